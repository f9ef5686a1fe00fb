"""One problem, and how several are told in one sentence."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from app_supervisor.reporting.text import clock

Key = tuple[str, str]  # what stays the same while a problem lasts: its family, and a route or ""

_TOLD_IN_FULL = 3


def family(kind: str) -> str:
    """A stall that turns out to be an outage is still the same problem."""
    return "stalled" if kind == "dependency" else kind


class Problem(NamedTuple):
    kind: str
    what: str  # holds no stack, log line or error text, so anyone may see it
    command: str  # to run next, without the app's name; "" if there is nothing to do
    critical: bool = True  # calls are failing or waiting now
    full: str = ""  # `what`, with details that are for admins only
    routes: tuple[str, ...] = ()
    since: float = 0  # on the wall clock; 0 if only watching can tell
    until: float = 0  # 0 while it stands
    is_recorded: bool = True  # False if other entries of the history say as much

    @property
    def keys(self) -> list[Key]:
        return [(family(self.kind), route) for route in self.routes or ("",)]


def tell(problems: Iterable[Problem], for_admin: bool, with_times: bool) -> str:
    """Describe the first few problems, and name the routes of the rest."""
    parts, named = [], set[str]()
    rest: dict[str, list[str]] = {}
    for index, problem in enumerate(problems):
        text = (for_admin and problem.full) or problem.what
        if index < _TOLD_IN_FULL:
            parts.append(f"{text} (since {clock(problem.since)})" if with_times else text)
            if len(problem.routes) == 1 and problem.routes[0] in text:
                named.update(problem.routes)
        if unnamed := [route for route in problem.routes if route not in named]:
            rest.setdefault(family(problem.kind), []).extend(unnamed)
            named.update(unnamed)
    return "; ".join(parts + [f"{kind}: {', '.join(routes)}" for kind, routes in rest.items()])


class Diagnosis(NamedTuple):
    """What is wrong with one app."""

    problems: Sequence[Problem]  # all of them, the most urgent first, and at least one

    @property
    def first(self) -> Problem:
        return self.problems[0]

    @property
    def told(self) -> list[Problem]:
        """The most urgent problem, and every other that concerns a further route."""
        found, named = [self.first], set(self.first.routes)
        for problem in self.problems[1:]:
            if not named.issuperset(problem.routes):
                found.append(problem)
                named.update(problem.routes)
        return found

    @property
    def since(self) -> float:
        return min(problem.since for problem in self.told)

    def of_route(self, route: str) -> "Diagnosis | None":
        found = [problem for problem in self.problems if route in problem.routes]
        return Diagnosis([found[0]._replace(routes=())]) if found else None

    def words(self, for_admin: bool) -> str:
        return tell(self.told, for_admin, with_times=True)

    def command(self, app: str) -> list[str]:
        """What to run next, after `supervisor`. Empty if there is nothing to do."""
        words = self.first.command.split()
        return words and [words[0], app, *words[1:]]

    def sentence(self, app: str) -> str:
        """For admins."""
        what, command = self.words(for_admin=True), " ".join(["supervisor", *self.command(app)])
        return f"{what}; run `{command}`" if self.first.command and f"`{command}`" not in what else what
