"""The time by which workers are judged."""

from collections import deque


class Clock:
    """Counts only the time for which the front could run. If it was frozen, so may its workers have been."""

    def __init__(self, now: float) -> None:
        self.now = now
        self._pauses: deque[tuple[float, float]] = deque(maxlen=100)

    def advance(self, now: float, expected: float, worked: float = 0) -> None:
        """`worked` is the CPU time that the front has used meanwhile: a busy front is not a frozen one."""
        if now - self.now - worked > 3 * expected and worked < (now - self.now) / 4:
            self._pauses.append((self.now + expected + worked, now))
        self.now = now

    def since(self, then: float) -> float:
        """0 for a time of 0, which stands for never."""
        if not 0 < then < self.now:
            return 0
        return self.now - then - sum(end - max(start, then) for start, end in self._pauses if end > then)
