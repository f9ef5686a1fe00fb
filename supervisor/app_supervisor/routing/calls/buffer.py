"""The bytes that the front holds for one app, within its max_buffered."""

from collections.abc import Callable
from dataclasses import dataclass, field

from app_protos.errors import CallError

_LARGEST_WINDOW = 1 << 20
_SMALLEST_WINDOW = 16 << 10


@dataclass(slots=True, eq=False, repr=False)
class Holder:
    """Something that has bytes in a buffer: a call, or a request that a door is still reading."""

    held: int = field(default=0, init=False)
    # The part of `held` that is set aside for one large payload from a worker.
    granted: int = field(default=0, init=False)

    def on_grant(self) -> None:
        """Called when the buffer has set aside the room that this holder asked for with `Buffer.ask`."""


class Buffer:
    def __init__(self, app: str, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self.on_shortage: Callable[[int], None] | None = None  # may free room for that many bytes
        self._app = app
        self._granted = 0
        self._asking: dict[Holder, int] = {}

    def has_room(self, size: int) -> bool:
        return self.used + size <= self.limit

    def check_room(self, size: int) -> CallError | None:
        """Return an error unless there is room for `size` more bytes, or room can be made."""
        if self.on_shortage and not self.has_room(size):
            self.on_shortage(size)
        if not self.has_room(size):
            return CallError("overloaded", f"{self._app} is at its max_buffered of {self.limit} bytes")
        return None

    def window(self, calls: int) -> int:
        """Return a new call's flow-control window.

        Windows shrink as calls add up, so that all of them fit.
        """
        share = (self.limit - self.used) // (8 * calls + 8)
        return _LARGEST_WINDOW if share > _LARGEST_WINDOW else max(share, _SMALLEST_WINDOW)

    def hold(self, holder: Holder, size: int) -> None:
        holder.held += size
        self.used += size

    def release(self, holder: Holder, size: int, granted: int = 0) -> None:
        """Give back `size` bytes, of which `granted` came from a grant."""
        holder.held -= size
        self.used -= size
        if granted:
            holder.granted -= granted
            self._granted -= granted
        if self._asking:
            self._grant()

    def ask(self, holder: Holder, size: int) -> None:
        """Queue for room for a payload that is larger than its call's window."""
        self._asking[holder] = size
        self._grant()

    def smallest_ask(self) -> int:
        """The fewest bytes for which a holder is waiting, or 0. One that has a grant waits for itself."""
        return min((size for holder, size in self._asking.items() if not holder.granted), default=0)

    def stop_asking(self, holder: Holder) -> None:
        self._asking.pop(holder, None)

    def _grant(self) -> None:
        """Grant room to the waiting holders that fit.

        One grant is allowed even when the buffer is full, or the requests that fill it could never be
        answered.
        """
        for holder, size in list(self._asking.items()):
            if not holder.granted and (not self._granted or self.has_room(size)):
                del self._asking[holder]
                holder.granted = size
                self._granted += size
                self.hold(holder, size)
                holder.on_grant()
