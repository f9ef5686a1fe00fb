"""Put each problem's start and end in its app's history, whether or not anyone is looking."""

import asyncio
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import anyio

from app_supervisor.keeping.history import INTERRUPTED, EntryKind, History, HistoryEntry
from app_supervisor.keeping.view import View
from app_supervisor.reporting.status.problems import diagnosis
from app_supervisor.reporting.status.problems.problem import Key, Problem, family, tell

_QUIET_SECONDS = 5  # how often to judge an app that has workers, but no calls
_TOGETHER_SECONDS = 10  # routes that go bad within this time share an entry, as in an outage
_RESUME_SECONDS = 300  # a problem that shows this soon after a change of front is the same one
_BEGUN_BY = {"stopped": EntryKind.STOP, "rolled_back": EntryKind.ROLLBACK}


class ProblemRecorder:
    """Judges an app when it has a new view, and by the clock unless it is asleep and well."""

    def __init__(self, view_of: Callable[[str], View | None], is_paused: Callable[[], bool]) -> None:
        self._view_of = view_of
        self._is_paused = is_paused
        self._watched: dict[str, Episodes] = {}
        self._due: set[str] = set()
        self._wake = asyncio.Event()

    def on_new_view(self, app: str) -> None:
        self._due.add(app)
        self._wake.set()

    async def run(self) -> None:
        for second in itertools.count():
            until = anyio.current_time() + 1
            while anyio.current_time() < until:
                await self._judge_due()
                with anyio.CancelScope(deadline=until):
                    await self._wake.wait()
            for app in self._watched:
                view = self._view_of(app)
                if not view or second % _QUIET_SECONDS == 0 or view.calls_in_flight or _has_warnings(view):
                    self._due.add(app)

    async def _judge_due(self) -> None:
        self._wake.clear()
        while self._due and not self._is_paused():
            app = self._due.pop()
            if view := self._view_of(app):
                episodes = self._watched.setdefault(app, Episodes(view.history))
                ended = view.figures.ended_warnings
                past = [diagnosis.route_problem(ended.popleft()) for _ in range(len(ended))]
                await episodes.update(diagnosis.find(view), past, time.time())
                # A job's record can change with no new view, as when its run ends in another front.
                if not (view.workers or view.starting_since or view.release.is_job or view.history.problems):
                    del self._watched[app]
            elif removed := self._watched.pop(app, None):
                await removed.update([], [], time.time())
            await anyio.lowlevel.checkpoint()


def _has_warnings(view: View) -> bool:
    return bool(view.figures.warnings or view.figures.ended_warnings)


@dataclass
class _Episode:
    entry: HistoryEntry
    is_recorded: bool
    members: dict[Key, Problem] = field(default_factory=dict)  # each as it was last seen


class Episodes:
    """One app's problems that have begun and not ended."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._open: dict[Key, _Episode] = {}

    async def update(self, standing: list[Problem], past: list[Problem], now: float) -> None:
        """`past` has the problems that are known to have ended since the last update, with their ends."""
        seen = {key: problem for problem in [*past, *reversed(standing)] for key in problem.keys}
        for key, problem in sorted(seen.items(), key=lambda item: item[1].since or now):
            if key not in self._open:
                self._open[key] = await self._begin(problem, problem.since or now)
            self._open[key].members[key] = problem
        episodes = {episode.entry.id: episode for episode in self._open.values()}
        for key, episode in list(self._open.items()):
            if key not in seen or seen[key].until:
                member = self._open.pop(key).members[key]
                episode.members[key] = member._replace(until=member.until or now)
        is_cut_short = any(problem.kind == diagnosis.SHUTTING_DOWN for problem in standing)
        for episode in episodes.values():
            self._revise(episode, INTERRUPTED if is_cut_short else "")
        self._history.problems = {key: episode.entry for key, episode in self._open.items()}

    async def _begin(self, problem: Problem, since: float) -> _Episode:
        for (kind, route), episode in self._open.items():
            is_alike = route and problem.routes and kind == family(problem.kind)
            if is_alike and abs(since - episode.entry.time) <= _TOGETHER_SECONDS:
                return episode
        entry = HistoryEntry(EntryKind.PROBLEM, time=since, ended=None)
        earlier = await self._history.read() if problem.is_recorded or problem.kind in _BEGUN_BY else ()
        if cause := _BEGUN_BY.get(problem.kind):
            entry.time = max((one.time for one in earlier if one.kind == cause), default=since)
        elif resumed := next((one for one in reversed(earlier) if _continues(one, problem, since)), None):
            # Another of its routes may have resumed it already.
            for episode in self._open.values():
                if episode.entry.id == resumed.id:
                    return episode
            entry.id, entry.time, entry.routes = resumed.id, resumed.time, resumed.routes
        return _Episode(entry, problem.is_recorded)

    def _revise(self, episode: _Episode, result: str) -> None:
        entry, members = episode.entry, list(episode.members.values())
        before = entry.reason, entry.routes, entry.ended
        entry.reason = members[0].kind
        entry.routes = tuple(dict.fromkeys([*entry.routes, *(r for one in members for r in one.routes)]))
        distinct = {one.what: one for one in members}.values()
        entry.summary = tell(distinct, for_admin=False, with_times=False)
        entry.detail = tell(distinct, for_admin=True, with_times=False)
        if all(one.until for one in members):
            entry.ended, entry.result = max(entry.time, *(one.until for one in members)), result
        # Its figures change each second, which is not worth a write.
        if episode.is_recorded and (entry.reason, entry.routes, entry.ended) != before:
            self._history.record(entry)


def _continues(entry: HistoryEntry, problem: Problem, since: float) -> bool:
    return (
        (entry.kind, entry.result, family(entry.reason))
        == (EntryKind.PROBLEM, INTERRUPTED, family(problem.kind))
        and (entry.ended or 0) >= since - _RESUME_SECONDS
        and (entry.routes == problem.routes or not set(entry.routes).isdisjoint(problem.routes))
    )
