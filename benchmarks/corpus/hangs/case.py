"""What a case consists of. Each runs as an app of its own, whose route `/work` calls `work`."""

import os
import threading
from enum import Enum
from typing import Any, ClassVar


class Row(Enum):
    """A kind of hang, and the seconds within which a fresh worker must answer at default settings."""

    LOST_CALLS = "calls are lost", 12
    LEAK = "leak or deadlock", 13
    OWN_LOCK = "own lock, in part or exclusive", 13
    OTHER = "other", 32
    SEVERAL_WORKERS = "several workers", 12
    OUTSIDE_LOCK = "several workers, outside lock", 30
    NO_CURE = "one worker, outside lock", 0  # it looks just as an outage does, so it is only reported

    def __init__(self, label: str, seconds: int) -> None:
        self.label, self.seconds = label, seconds


def signature() -> str:
    """The end of every good reply."""
    return f"pid={os.getpid()}"


def in_thread(func: Any, *args: Any) -> None:
    threading.Thread(target=func, args=args, daemon=True).start()


class Case:
    """A subclass's docstring is its row in the table. `start`, `work` and `trip` may be async.

    Libraries are imported in `start`, so that each app loads only its own.
    """

    host: ClassVar[str] = "fastapi"  # or "flask", "django", "django_wsgi" or "handler"
    workers: ClassVar[int | str] = 1
    exclusive: ClassVar[bool] = False
    # Its kind, for callers who never give up. None if it is no hang, so that its worker must be kept.
    row: ClassVar[Row | None]
    # Trouble that starts outside the process: "drop" its connections, "silence" the HTTP server,
    # "lock" its table, or "stop" the database.
    outside: ClassVar[str] = ""
    patient: ClassVar[bool] = False  # only for what is no hang: a hang is played with both kinds of caller
    sets_timeout: ClassVar[bool] = False  # callers give up by a header, and not by leaving
    over_websocket: ClassVar[bool] = False
    bystander: ClassVar[str] = ""  # a path that is called as often as the hung one, and must always answer
    rate: ClassVar[float] = 4  # calls a second
    warm_up_calls: ClassVar[int] = 5
    # What the incident, or the app's `problem`, should say: the function, and what it waits on.
    stands_in: ClassVar[str] = "work"
    waits_on: ClassVar[str] = ""
    declared_timeout: ClassVar[float] = 0  # in multiples of hang_timeout

    def __init__(self) -> None:
        self.database = os.environ["CASE_DATABASE"]  # a URL
        self.table = os.environ["CASE_TABLE"]
        self.upstream_port = int(os.environ["CASE_UPSTREAM"])  # an HTTP server's
        self.upstream = f"http://127.0.0.1:{self.upstream_port}/"
        self.hang_timeout = float(os.environ["CASE_HANG_TIMEOUT"])
        self.query = f"select count(*) from {self.table}"
        self.tripped = False
        self.leaked: list[Any] = []

    @classmethod
    def path(cls, number: int) -> str:
        """Where the call with this number goes."""
        return "work"

    def add_routes(self, api: Any) -> None:
        """Give a FastAPI app the routes that `path` names, if that is not `work`."""

    def start(self) -> Any:
        """Open clients, as a lifespan would."""

    def work(self) -> Any:
        raise NotImplementedError

    def trip(self) -> Any:
        """Cause the trouble, in this process."""

    def after_trip(self) -> list[Any]:
        """Functions for FastAPI to run as background tasks, once the reply to `/trip` has gone."""
        return []
