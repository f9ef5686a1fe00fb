"""Format the access log's lines. Every call may get one, so the parts that lines share are built once.

The log's own formatter takes 4 µs for a line, a fifth of a small call. This takes a tenth of that.
"""

import json
import string
from urllib.parse import quote_from_bytes

from app_protos.errors import HTTP_STATUS
from app_supervisor.reporting.text import escape
from app_supervisor.routing.figures import BLAMELESS
from app_supervisor.text.masking import mask
from app_supervisor.text.units import timestamp

# What can stand unquoted both in a line of text and in a JSON string.
_PLAIN = (string.ascii_letters + string.digits + "!$%&'()*+,-./:;=@[]^_{|}~").encode()
_CALLERS_OWN = (*BLAMELESS, "cancelled", "unauthenticated", "unknown_app")
# Durations are whole ticks, since formatting a float would be a third of a line's cost.
TICKS_A_SECOND = 10_000


class _Seconds(dict[int, str]):
    def __missing__(self, ticks: int) -> str:
        text = f"{ticks / TICKS_A_SECOND:.4f}"
        if ticks < TICKS_A_SECOND:
            self[ticks] = text
        return text


_SECONDS = _Seconds()


class Outcome:
    """The shared parts of the lines for calls to one route that ended in the same way."""

    def __init__(
        self, app: str, method: str, route: str, status: int | str, reason: str, failed: bool
    ) -> None:
        self.app = app
        self.failed = failed
        is_5xx = (status if isinstance(status, int) else HTTP_STATUS.get(status, 200)) >= 500
        is_ours = reason not in _CALLERS_OWN or (is_5xx and reason != "invalid_request")
        self.level = level = "ERROR" if failed and is_ours else "INFO"
        # The path to log for a call that is not a web request. A servicer's method is a path already.
        self.path = quoted((f"/{route.lstrip('/')}" if "/" in route else f"/{app}/{route}").encode())
        what = route if route.startswith(f"{method} ") else f"{method} {route}"
        self.text = escape(f"{what} status={status} reason={reason}").replace("\n", "\\n")
        self.prefix = f"{level:7} {app or 'front'} call="
        fields = {"level": level, "app": app, "method": method, "route": route, "status": status}
        fields |= {"reason": reason, "message": self.text}
        self.json = json.dumps({name: value for name, value in fields.items() if value})[1:-1]


# One call: its outcome, its number, its duration in ticks, and its path and client if they are logged.
Request = tuple[Outcome, int, int, str, str]


def quoted(text: bytes) -> str:
    """A caller's text, percent-encoded where it could pass for more than one field."""
    return mask(quote_from_bytes(text, _PLAIN) if text.translate(None, _PLAIN) else text.decode())


def message(request: Request) -> str:
    return as_text([request], 0).partition(": ")[2][:-1]


def as_text(requests: list[Request], time: float) -> str:
    """What `format_line` would give, in a fraction of its time."""
    when = timestamp(time)
    lines = [
        f"{when} {outcome.prefix}{number.to_bytes(8).hex()}: {outcome.text} duration={_SECONDS[ticks]}s"
        f"{path and ' path='}{path}{path and ' client='}{client}\n"
        for outcome, number, ticks, path, client in requests
    ]
    return "".join(lines)


def as_json(requests: list[Request], time: float) -> str:
    when, lines = timestamp(time), []
    for outcome, number, ticks, path, client in requests:
        more = path and f', "path": "{path}", "client": "{client}"'
        lines.append(
            f'{{"time": "{when}", "call_id": "{number.to_bytes(8).hex()}", {outcome.json}, '
            f'"duration_seconds": {_SECONDS[ticks]}{more}}}\n'
        )
    return "".join(lines)
