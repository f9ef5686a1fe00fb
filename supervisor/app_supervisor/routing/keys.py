"""Calls with one key take turns. The first in line holds it until nothing of that call runs."""

from collections import deque
from collections.abc import Callable, Iterator

from app_supervisor.routing.call import Call


class Keys:
    def __init__(self) -> None:
        self._lines: dict[str, dict[Call, None]] = {}
        self._next: deque[Call] = deque()

    def __len__(self) -> int:
        return len(self._lines)

    def take(self, call: Call) -> bool:
        """False if the call must wait its turn."""
        line = self._lines.setdefault(call.key, {})
        line[call] = None
        return len(line) == 1

    def leave(self, call: Call, start: Callable[[Call], None]) -> None:
        """Give up the key, or a place in its line. `start` gets the call whose turn has come."""
        line = self._lines[call.key]
        held = next(iter(line)) is call
        del line[call]
        if not line:
            del self._lines[call.key]
        elif held:
            self._next.append(next(iter(line)))
            # `start` may fail its call and so come back here. A long line must not become a deep stack.
            if len(self._next) == 1:
                while self._next:
                    if not self._next[0].done:
                        start(self._next[0])
                    self._next.popleft()

    def holder(self, key: str) -> Call:
        return next(iter(self._lines[key]))

    def holders_in_the_way(self) -> Iterator[Call]:
        return (next(iter(line)) for line in self._lines.values() if len(line) > 1)
