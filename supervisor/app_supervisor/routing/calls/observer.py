"""What a queue tells of its calls."""

from typing import Protocol

from app_supervisor.routing.calls.call import Call


class Observer(Protocol):
    """Sees each call come and go, for traces, the access log and a canary."""

    sees_all: bool  # if not, it is told only of the ends of calls that fail

    def started(self, call: Call, app: str) -> None: ...
    def ended(self, call: Call, app: str, code: str) -> None: ...
