"""What a case consists of. Each runs as an app of its own, whose route `/work` calls `work`."""

import os
from typing import Any, ClassVar


class Case:
    """A subclass's docstring is its row in the table. `start`, `work` and `trip` may be async.

    Libraries are imported in `start`, so that each app loads only its own.
    """

    host: ClassVar[str] = "fastapi"  # or "flask", "django", "django_wsgi" or "handler"
    # True if a fresh process would serve. If not, the right thing is to keep the one that is serving.
    hang: ClassVar[bool] = True
    # Trouble that starts outside the process: "drop" its connections, "silence" the HTTP server,
    # "lock" its table, or "stop" the database.
    outside: ClassVar[str] = ""
    callers: ClassVar[str] = "give up"  # or "wait", or "set a timeout"
    rate: ClassVar[float] = 4  # calls a second
    quick_at_first: ClassVar[bool] = True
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

    def start(self) -> Any:
        """Open clients, as a lifespan would."""

    def work(self) -> Any:
        raise NotImplementedError

    def trip(self) -> Any:
        """Cause the trouble, in this process."""

    def after_trip(self) -> list[Any]:
        """Functions for FastAPI to run as background tasks, once the reply to `/trip` has gone."""
        return []
