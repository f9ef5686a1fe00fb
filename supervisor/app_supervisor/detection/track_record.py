"""How calls to one handler or HTTP route usually fare. This tells a stall from slowness."""

_SAMPLES = 8
_FAR_LONGER = 1.5


class TrackRecord:
    """It belongs to the app, and outlives workers. A time of 0 means never."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.called_at = 0.0
        self.sampled_at = 0.0
        self.succeeded_at: dict[int, float] = {}  # when a call last succeeded, by the worker's pid
        self.gives_content = False  # it has answered with a 2xx or 304, so its redirects may be refusals
        self.streams_end = False  # a response that came in pieces has been seen to finish, as a download does
        self.samples: tuple[float, ...] = ()  # the seconds that the last few successes took

    def sample(self, seconds: float, now: float) -> None:
        """Record how long a success took.

        Pass only calls that were sent since `sampled_at`, so that all the calls that one outage held up count
        as one sample.
        """
        self.samples = (seconds, *self.samples[: _SAMPLES - 1])
        self.sampled_at = now

    @property
    def too_long(self) -> float:
        """The seconds past which a wait is unusual. One slow answer among quick ones does not raise this."""
        slowest = sorted(self.samples, reverse=True) or [0]
        return _FAR_LONGER * slowest[len(slowest) > 2]
