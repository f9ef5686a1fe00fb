"""Which side of a canary each client is on. This is pure.

A client is an address. But one address can stand for many callers, as a proxy's or a load generator's does,
and the canary would then get all of their calls or none. So such an address is taken apart: first into its
connections, and if need be into single calls.
"""

from dataclasses import dataclass
from typing import NamedTuple

from app_supervisor.keeping.deploys.regressions import Client, Side

# Clients are kept in groups, so that memory has a bound and yet no client is ever forgotten.
_GROUPS = 1 << 16
# The multiples of this number fill the range from 0 to 1 evenly, and never repeat a pattern that calls might.
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_THIS_HOST = {"127.0.0.1", "::1", "::ffff:127.0.0.1", ""}  # the peer of a Unix socket has no address
# A client is taken apart only while the odds of going to the canary are out by this factor,
_TOO_FAR_OUT = 2
# and once it has made this many calls, which for an address must be this share of all.
_BUSY_CONNECTION_CALLS = 30
_BUSY_ADDRESS_CALLS, _BUSY_ADDRESS_SHARE = 200, 0.2


class ClientAddress(NamedTuple):
    address: str  # after trusted proxies
    port: int  # of its connection
    is_forwarded: bool = False  # a trusted proxy gave the address


@dataclass(slots=True)
class _Placed:
    side: Side
    calls: int = 0
    is_taken_apart: bool = False


class Sides:
    def __init__(self, share: float, whole_addresses: bool) -> None:
        """`whole_addresses` is for an app that keeps something for each address in a worker's memory."""
        self._share = share
        self._whole_addresses = whole_addresses
        self._placed: dict[int, _Placed] = {}
        self._draws = 0
        self._calls = 0
        self._by_side = [0, 0]  # the calls since a client was last taken apart

    def place(self, caller: ClientAddress | None) -> tuple[Side, Client]:
        """Return the side for one more call, and whose it is. A call with no `caller` is placed by itself."""
        side, client = (caller and self._find(caller)) or (self._draw(), None)
        self._calls += 1
        self._by_side[side] += 1
        return side, client

    def _find(self, caller: ClientAddress) -> tuple[Side, Client] | None:
        address = caller.address
        if self._whole_addresses or address not in _THIS_HOST:
            placed = self._count(address)
            is_busy = placed.calls > max(_BUSY_ADDRESS_CALLS, _BUSY_ADDRESS_SHARE * self._calls)
            if self._whole_addresses or caller.is_forwarded or self._stays_whole(placed, is_busy):
                return placed.side, address
        placed = self._count(connection := (address, caller.port))
        is_whole = self._stays_whole(placed, placed.calls > _BUSY_CONNECTION_CALLS)
        return (placed.side, connection) if is_whole else None

    def _count(self, client: Client) -> _Placed:
        group = hash(client) % _GROUPS
        if (placed := self._placed.get(group)) is None:
            placed = self._placed[group] = _Placed(self._draw())
        placed.calls += 1
        return placed

    def _stays_whole(self, placed: _Placed, is_busy: bool) -> bool:
        if is_busy and not placed.is_taken_apart:
            old, new = self._by_side[Side.OLD] * self._share, self._by_side[Side.NEW] * (1 - self._share)
            if max(old, new) > _TOO_FAR_OUT * min(old, new):
                placed.is_taken_apart, self._by_side = True, [0, 0]
        return not placed.is_taken_apart

    def _draw(self) -> Side:
        self._draws += 1
        return Side.NEW if self._draws * _GOLDEN_RATIO % 1 < self._share else Side.OLD
