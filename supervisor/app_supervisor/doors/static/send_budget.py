"""The memory that one app's static files may take while they are sent, apart from the app's own caps."""

from functools import partial
from time import monotonic

from app_protos.errors import CallError
from app_supervisor.doors.net.exchange import Exchange

_LIMIT = 256 << 20
_REQUEST_BYTES = 4096
_SEARCH_SECONDS = 1


class SendBudget:
    def __init__(self) -> None:
        self._held: dict[Exchange, int] = {}
        self._used = 0
        self._silent: list[Exchange] = []  # the longest silent last
        self._search_again_at = 0.0

    def hold(self, exchange: Exchange, body_bytes: int) -> None:
        """Count a request, with that much of its body, until it closes. Raises CallError if it can't fit."""
        size = _REQUEST_BYTES + len(exchange.target) + body_bytes
        more = size - self._held.get(exchange, 0)
        while self._used + more > _LIMIT:
            if not self._evict_one():
                raise CallError("overloaded", f"{exchange.app} is sending as many files as it can")
        self._used += more
        self._held[exchange] = size
        exchange.on_close = partial(self.release, exchange)

    def release(self, exchange: Exchange) -> None:
        self._used -= self._held.pop(exchange, 0)

    def _evict_one(self) -> bool:
        """Cut the client that has read nothing for longest, if that is past its patience."""
        if not self._silent and monotonic() > self._search_again_at:
            self._search_again_at = monotonic() + _SEARCH_SECONDS
            self._silent = sorted(filter(_has_stopped, self._held), key=Exchange.silent_for)
        while self._silent:
            if (exchange := self._silent.pop()) in self._held and _has_stopped(exchange):
                self.release(exchange)
                exchange.evict()
                return True
        return False


def _has_stopped(exchange: Exchange) -> bool:
    return exchange.silent_for() >= exchange.patience
