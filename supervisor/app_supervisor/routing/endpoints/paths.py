"""Name a request by its route, such as `GET /orders/{id}`, before any worker has seen it.

The names label metrics, so their number has a bound whatever callers send. A worker lists the routes
that its framework declares. Any other request is UNKNOWN, since a path may hold a user's data.
"""

import re
from collections.abc import Callable
from functools import cached_property
from operator import itemgetter

from app_protos.report_pb2 import HttpRoute, Manifest

UNKNOWN = "(unknown)"
WEBSOCKET = "WEBSOCKET"
METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", WEBSOCKET})
OTHER_METHOD = "OTHER"

_PARAMETER = re.compile(r"\{(\w+)(?::([^{}]+))?\}")
_KINDS = {"": "[^/]+", "int": "[0-9]+", "uuid": "[-0-9a-fA-F]{32,36}", "path": ".*"}


class _Template:
    """One declared route. Its literal segments find it, and `pattern` checks the others if they need it."""

    def __init__(self, order: int, route: HttpRoute) -> None:
        self.order = order
        self.methods = set(route.methods)
        self.name = _PARAMETER.sub(r"{\1}", route.path)
        self._path = route.path
        segments = route.path.split("/")
        # The position of a parameter that takes any number of segments.
        self.open_at = next((at for at, text in enumerate(segments) if ":path}" in text), None)
        self.length = len(segments)
        self.literals = {
            at: text.encode() for at, text in enumerate(segments[: self.open_at]) if "{" not in text
        }
        self.is_plain = all("{" not in text or re.fullmatch(r"\{\w+\}", text) for text in segments)

    def takes(self, method: str, length: int) -> bool:
        if length < self.length or (length > self.length and self.open_at is None):
            return False
        if not self.methods or method in self.methods:
            return True
        # Frameworks and their middleware answer these two for routes that don't declare them.
        return method == "OPTIONS" or (method == "HEAD" and "GET" in self.methods)

    @cached_property
    def pattern(self) -> re.Pattern[bytes]:
        """The route's regular expression.

        It matches in linear time, because each parameter ends at the first place where the text after it
        fits.
        """
        first, *rest = _PARAMETER.split(self._path)
        pattern = re.escape(first)
        for at in range(0, len(rest), 3):
            kind, after = rest[at + 1] or "", re.escape(rest[at + 2])
            value = _KINDS.get(kind) or f"(?:{'|'.join(map(re.escape, kind.split('|')))})"
            if at + 3 == len(rest):
                pattern += value + after
            else:
                pattern += f"(?>{value}{'?' * (kind in _KINDS)}{after})"
        return re.compile(pattern.encode(), re.DOTALL)


# A group of templates whose literal segments are at the same positions. It pairs a function that picks those
# segments from a path with the templates, and their labels, keyed by those segments.
_Shape = tuple[Callable[[list[bytes]], object], dict[object, list[tuple[_Template, str]]]]


class Paths:
    """The routes of one version of an app."""

    def __init__(self, manifest: Manifest) -> None:
        self._routes = manifest.routes
        self._methods = METHODS.union(*(route.methods for route in manifest.routes))
        self._longest = max((route.path.count("/") + 1 for route in manifest.routes), default=0)
        self._shapes: dict[tuple[str, int], list[_Shape]] = {}  # by method and number of segments

    def label(self, method: str, path: bytes) -> str:
        """`method` is empty for a WebSocket. `path` is decoded, and without its root path."""
        if not self._routes:
            return UNKNOWN
        if method not in self._methods:
            method = OTHER_METHOD if method else WEBSOCKET
        segments = path.split(b"/", self._longest)
        shapes = self._shapes.get((method, len(segments)))
        if shapes is None:
            shapes = self._index(method, len(segments))
        found, earliest = UNKNOWN, len(self._routes)
        for read, templates in shapes:
            for template, label in templates.get(read(segments), ()):
                if template.order < earliest and (
                    # No parameter is empty; 47 is "/".
                    b"//" not in path and (path[-1] != 47 or template.name[-1] == "/")
                    if template.is_plain
                    else template.pattern.fullmatch(path)
                ):
                    found, earliest = label, template.order
        return found

    @cached_property
    def _templates(self) -> list[_Template]:
        return [_Template(order, route) for order, route in enumerate(self._routes)]

    def _index(self, method: str, length: int) -> list[_Shape]:
        shapes: dict[tuple[int, ...], _Shape] = {}
        for template in self._templates:
            if template.takes(method, length) and (positions := tuple(template.literals)):
                _, templates = shapes.setdefault(positions, (itemgetter(*positions), {}))
                key = itemgetter(*positions)(template.literals)
                templates.setdefault(key, []).append((template, f"{method} {template.name}"))
        found = self._shapes[method, length] = list(shapes.values())
        return found
