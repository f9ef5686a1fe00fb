"""A request to a hosted web app, as it crosses the link."""

from dataclasses import dataclass, fields
from operator import attrgetter


@dataclass(slots=True)
class Request:
    """All of a request but its headers and body.

    It travels as one string, a line for each field, which costs far less than a field of a frame for each.
    HTTP allows no line feed in any of them. Bytes are held as Latin-1.
    """

    method: str  # empty for a WebSocket
    raw_path: str
    query: str
    root_path: str
    scheme: str
    http_version: str
    client_host: str
    client_port: str
    server_host: str
    server_port: str
    subprotocols: str = ""  # separated by commas
    route: str = ""  # the front's name for the request, such as "GET /orders/{id}"

    def pack(self) -> str:
        return "\n".join(_values(self))


def unpack(packed: str) -> Request:
    return Request(*packed.split("\n", _SEPARATORS))


_values = attrgetter(*(field.name for field in fields(Request)))
_SEPARATORS = len(fields(Request)) - 1  # the route is last, since an app could declare one with a line feed
