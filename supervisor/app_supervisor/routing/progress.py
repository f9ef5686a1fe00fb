"""How calls to each handler or HTTP route have fared. The keeper reads this to tell a stall from slowness."""

_SAMPLES = 8
_FAR_LONGER = 1.5
_MISSES_KEPT = 16


class Pace:
    """How long one handler or route takes to answer. It belongs to the app, and outlives workers."""

    def __init__(self) -> None:
        self.called_at = 0.0
        self.sampled_at = 0.0
        self.streams_end = False  # a response that came in pieces has been seen to finish, as a download does
        self._samples: tuple[float, ...] = ()

    def sample(self, seconds: float, now: float) -> None:
        """Record how long an answer took.

        Pass only calls that were sent since `sampled_at`, so that all the calls that one outage held up count
        as one sample.
        """
        self._samples = (seconds, *self._samples[: _SAMPLES - 1])
        self.sampled_at = now

    @property
    def is_known(self) -> bool:
        return bool(self._samples)

    @property
    def too_long(self) -> float:
        """The seconds past which a wait is unusual. One slow answer among quick ones does not raise this."""
        slowest = sorted(self._samples, reverse=True) or [0]
        return _FAR_LONGER * slowest[len(slowest) > 2]


class Progress:
    """The answers and misses of one handler or route in one worker. A time of 0 means never."""

    answers = 0
    answered_at = 0.0
    declined_at = 0.0  # when it last turned a request down, as with a 404
    # Misses since `answered_at`. A miss is a call that was given up, timed out or failed after a long wait.
    misses = 0
    missing_since = 0.0  # when the first of them was sent
    last_miss_sent_at = 0.0
    timed_out = False  # one of them used all of its timeout
    declared = 0.0  # the longest timeout that the app declares for any of them
    missed: tuple[int, ...] = ()  # the numbers of the last few

    @classmethod
    def of_all(cls, parts: list["Progress"]) -> "Progress":
        """Several routes' records as one. Misses count whatever the other routes have answered since."""
        whole = cls()
        for part in parts:
            whole.answers += part.answers
            whole.answered_at = max(whole.answered_at, part.answered_at)
            whole.declined_at = max(whole.declined_at, part.declined_at)
            whole.misses += part.misses
            whole.missing_since = min(filter(None, (whole.missing_since, part.missing_since)), default=0)
            whole.missed += part.missed
        return whole

    def answer(self, now: float) -> None:
        self.answers += 1
        self.answered_at = now
        if self.misses:
            self.forget_misses()

    def forget_misses(self) -> None:
        self.misses, self.missing_since, self.timed_out, self.declared, self.missed = 0, 0, False, 0, ()

    def miss(self, call: int, sent_at: float, declared: float, timed_out: bool) -> None:
        self.misses += 1
        self.last_miss_sent_at = max(self.last_miss_sent_at, sent_at)
        self.missed = (*self.missed[-_MISSES_KEPT:], call)
        if sent_at > self.answered_at:
            self.missing_since = min(self.missing_since or sent_at, sent_at)
            self.timed_out = self.timed_out or timed_out
            self.declared = max(self.declared, declared)
