"""Play cases against a server: call steadily, start the trouble, and see which process answers when."""

import asyncio
import contextlib
import itertools
import math
import tempfile
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from benchmarks.corpus.dependencies import Network, Postgres, postgres
from benchmarks.corpus.hangs.callers import Caller
from benchmarks.corpus.hangs.case import Case, Row

_GIVE_UP_SECONDS = 3
_TROUBLE = 2.5  # times hang_timeout, for a case that no fresh worker cures


class Play(NamedTuple):
    """A case, with callers who either never give up or soon do."""

    case: type[Case]
    patient: bool

    @property
    def name(self) -> str:
        return self.case.__name__ + "-patient" * self.patient

    @property
    def row(self) -> Row | None:
        is_sooner = not self.patient and self.case.row in (Row.LEAK, Row.OTHER)
        return Row.LOST_CALLS if is_sooner else self.case.row

    @property
    def is_curable(self) -> bool:
        return self.row not in (None, Row.NO_CURE)


def plays_of(cases: Iterable[type[Case]]) -> list[Play]:
    return [Play(case, one) for case in cases for one in ([False, True] if case.row else [case.patient])]


class Reply(NamedTuple):
    ended: float
    pid: int  # 0 if it failed


@dataclass
class Outcome:
    first_pid: int
    tripped_at: float = math.inf
    replies: list[Reply] = field(default_factory=list)
    bystanders: list[int] = field(default_factory=list)  # who answered each
    last_pid: int = 0  # who answered once the trouble was over
    start_ups: list[float] = field(default_factory=list)  # how long each of the app's processes took to start
    problems: dict[str, float] = field(default_factory=dict)  # what the server said, and how soon

    @property
    def recovery(self) -> float:
        """Seconds until another process answered."""
        others = (reply.ended for reply in self.replies if reply.pid not in (0, self.first_pid))
        return min(others, default=math.inf) - self.tripped_at


@dataclass
class Scene:
    """One play, with dependencies of its own."""

    play: Play
    hang_timeout: float
    database: Postgres
    network: Network
    env: dict[str, str]

    async def run(self, caller: Caller, window: float, has_noticed: Callable[[Outcome], bool]) -> Outcome:
        """Keep calling until the trouble has run its course and the server `has_noticed`, or for `window`."""
        case = self.play.case
        outcome = Outcome(await caller.until_answered("pid", 60))
        for number in range(case.warm_up_calls):
            if not await self._call(caller, number, 30):
                raise RuntimeError(f"{case.__name__} does not work even before its trouble")
        async with asyncio.TaskGroup() as calls:
            Path(self.env["CASE_TRIPPED"]).touch()
            await caller.post("trip", 30)
            with self._trouble_outside():
                outcome.tripped_at = monotonic()
                calling = calls.create_task(self._keep_calling(caller, outcome))
                while monotonic() < outcome.tripped_at + window:
                    if self._has_run_its_course(outcome) and has_noticed(outcome):
                        break
                    await asyncio.sleep(0.1)
            if not case.row:
                await asyncio.sleep(self.hang_timeout / 2)
                outcome.last_pid = await caller.until_answered("pid", window)
            calling.cancel()
        outcome.start_ups = list(map(float, Path(self.env["CASE_STARTS"]).read_text().split()))
        return outcome

    def _has_run_its_course(self, outcome: Outcome) -> bool:
        if self.play.is_curable:
            return outcome.recovery < math.inf
        return monotonic() > outcome.tripped_at + _TROUBLE * self.hang_timeout

    def _trouble_outside(self) -> contextlib.AbstractContextManager[None]:
        match self.play.case.outside:
            case "lock":
                return self.database.locked(self.env["CASE_TABLE"])
            case "stop":
                return self.database.stopped()
            case "silence":
                return self.network.silent()
            case "drop":
                self.network.drop()
        return contextlib.nullcontext()

    async def _call(self, caller: Caller, number: int, patience: float | None, header: str = "") -> int:
        path = self.play.case.path(number)
        if self.play.case.over_websocket:
            return await caller.chat(path, patience)
        return await caller.post(path, patience, header)

    async def _keep_calling(self, caller: Caller, outcome: Outcome) -> None:
        case, patient = self.play
        header = "call-timeout: 1\r\n" * (case.sets_timeout and not patient)

        async def call(number: int) -> None:
            pid = await self._call(caller, number, None if patient else _GIVE_UP_SECONDS, header)
            outcome.replies.append(Reply(monotonic(), pid))

        async def call_bystander() -> None:
            outcome.bystanders.append(await caller.post(case.bystander))

        async with asyncio.TaskGroup() as calls:
            for number in itertools.count():
                await asyncio.sleep(outcome.tripped_at + number / case.rate - monotonic())
                calls.create_task(call(number))
                if case.bystander:
                    calls.create_task(call_bystander())


@contextlib.asynccontextmanager
async def scenes(plays: Sequence[Play], hang_timeout: float) -> AsyncIterator[list[Scene]]:
    async with contextlib.AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        shared, made = stack.enter_context(postgres()), []
        for number, play in enumerate(plays):
            database = stack.enter_context(postgres()) if play.case.outside == "stop" else shared
            database.run(f"create table {(table := f'orders_{number}')} (id int)")
            network = Network()
            env = {
                "CASE": play.case.__name__,
                "CASE_HOST": play.case.host,
                "CASE_DATABASE": database.url(await stack.enter_async_context(network.proxy(database.port))),
                "CASE_TABLE": table,
                "CASE_UPSTREAM": str(await stack.enter_async_context(network.http_server())),
                "CASE_HANG_TIMEOUT": str(hang_timeout),
                "CASE_TRIPPED": f"{folder}/{number}.tripped",
                "CASE_STARTS": f"{folder}/{number}.starts",
            }
            made.append(Scene(play, hang_timeout, database, network, env))
        yield made
