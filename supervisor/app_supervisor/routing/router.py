"""Find an app's route, by its name or by a Host header."""

from app_protos.errors import CallError, format_call_id, shorten
from app_supervisor.routing.call import Call
from app_supervisor.routing.route import Route


class Router:
    def __init__(self) -> None:
        self.routes: dict[str, Route] = {}
        self.hosts: dict[str, Route] = {}

    def submit(self, app: str, call: Call) -> None:
        if route := self.routes.get(app):
            route.submit(call)
        else:
            call.done, call.error = True, unknown_app(app, call.number)


def unknown_app(app: str, number: int = 0) -> CallError:
    call_id = format_call_id(number) if number else ""
    return CallError("unknown_app", f"there is no app {shorten(app, 100)!r}", call_id=call_id)
