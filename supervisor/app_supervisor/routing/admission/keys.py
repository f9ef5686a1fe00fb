"""Calls with one key take turns. The first in line holds it until nothing of that call runs."""

from collections import deque
from collections.abc import Callable, Iterator

from app_supervisor.routing.admission.locks import Locks
from app_supervisor.routing.calls.call import Call


class Keys:
    """One app's keys, each with its line of calls. `locks` extends them across fronts during an upgrade."""

    def __init__(self, app: str = "", locks: Locks | None = None) -> None:
        self._app = app
        self._locks = locks or Locks()
        self._elsewhere: set[str] = set()  # keys that another front holds; all of our calls for them wait
        self._lines: dict[str, dict[Call, None]] = {}
        self._next: deque[Call] = deque()

    def __len__(self) -> int:
        return len(self._lines)

    def take(self, call: Call) -> bool:
        """Queue the call for its key. Returns True if it holds the key now, and False if it must wait."""
        line = self._lines.setdefault(call.key, {})
        line[call] = None
        if len(line) == 1 and not self._locks.take_key(self._app, call.key):
            self._elsewhere.add(call.key)
        return len(line) == 1 and call.key not in self._elsewhere

    def try_again(self, start: Callable[[Call], None]) -> None:
        """Take the keys that another front has let go. `start` gets the first call in each line."""
        for key in list(self._elsewhere):
            if key in self._elsewhere and self._locks.take_key(self._app, key):
                self._elsewhere.remove(key)
                start(next(iter(self._lines[key])))

    def leave(self, call: Call, start: Callable[[Call], None]) -> None:
        """Give up the key, or a place in its line. `start` gets the call whose turn has come."""
        line = self._lines[call.key]
        held = self.holder(call.key) is call
        del line[call]
        if not line:
            del self._lines[call.key]
            self._elsewhere.discard(call.key)
            self._locks.release_key(self._app, call.key)
        elif held:
            self._next.append(next(iter(line)))
            # `start` may fail its call and so come back here. A long line must not become a deep stack.
            if len(self._next) == 1:
                while self._next:
                    if not self._next[0].done:
                        start(self._next[0])
                    self._next.popleft()

    def holder(self, key: str) -> Call | None:
        """Return the call that holds `key`, or None if another front holds it."""
        return None if key in self._elsewhere else next(iter(self._lines[key]))

    def holders_in_the_way(self) -> Iterator[Call]:
        """Return the calls that hold a key for which another call is waiting."""
        return (holder for key, line in self._lines.items() if len(line) > 1 and (holder := self.holder(key)))
