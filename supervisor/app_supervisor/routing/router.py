"""Find an app's queue, by its name or by a Host header."""

from app_protos.errors import CallError, shorten
from app_supervisor.routing.app_queue import AppQueue


class Router:
    def __init__(self) -> None:
        self.queues: dict[str, AppQueue] = {}
        self.hosts: dict[str, AppQueue] = {}


def unknown_app(app: str) -> CallError:
    return CallError("unknown_app", f"there is no app {shorten(app, 100)!r}")
