"""The time by which workers are judged."""

from collections import deque


class Clock:
    """A clock that leaves out the time for which the front was frozen.

    Whatever froze the front, such as a paused container, may have frozen its workers too, and they must not
    be blamed for that.
    """

    def __init__(self, now: float) -> None:
        self.now = now
        self._pauses: deque[tuple[float, float]] = deque(maxlen=100)

    def advance(self, now: float, expected: float, worked: float = 0) -> None:
        """Move to `now`, noting a pause if far more than `expected` seconds have passed.

        `worked` is the CPU time that the front used meanwhile, which tells a busy front from a frozen one.
        """
        if now - self.now - worked > 3 * expected and worked < (now - self.now) / 4:
            self._pauses.append((self.now + expected + worked, now))
        self.now = now

    def since(self, then: float) -> float:
        """Return the seconds since `then`, less any pauses. A `then` of 0 means never, and gives 0."""
        if not 0 < then < self.now:
            return 0
        return self.now - then - sum(end - max(start, then) for start, end in self._pauses if end > then)
