"""Play cases against a server: call steadily, start the trouble, and see which process answers when."""

import asyncio
import contextlib
import itertools
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from benchmarks.corpus.case import Case
from benchmarks.corpus.dependencies import Network, Postgres, postgres

_GIVE_UP_SECONDS = 3
_TROUBLE = 2.5  # times hang_timeout, for a case that is no hang
_tables = (f"orders_{number}" for number in itertools.count())


class Reply(NamedTuple):
    sent: float
    ended: float
    pid: int  # 0 if it failed


@dataclass
class Outcome:
    first_pid: int
    tripped_at: float = math.inf
    replies: list[Reply] = field(default_factory=list)
    last_pid: int = 0  # who answered once the trouble was over
    problem: str = ""  # what the server said during it

    @property
    def recovery(self) -> float:
        """Seconds until another process answered."""
        others = (reply.ended for reply in self.replies if reply.pid not in (0, self.first_pid))
        return min(others, default=math.inf) - self.tripped_at


@dataclass
class Scene:
    """One case, with dependencies of its own."""

    case: type[Case]
    hang_timeout: float
    database: Postgres
    network: Network
    env: dict[str, str]
    port: int = 0
    prefix: str = ""

    async def post(self, path: str, patience: float | None = None, header: str = "") -> int:
        """The id of the process that answered, or 0. Each call has its own connection."""
        head = f"POST {self.prefix}/{path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: 0\r\n{header}"
        with contextlib.suppress(OSError, EOFError):
            async with asyncio.timeout(patience):
                reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
                with contextlib.closing(writer):
                    writer.write(f"{head}connection: close\r\n\r\n".encode())
                    status, _, body = (await reader.read()).partition(b"\r\n\r\n")
            if status.startswith(b"HTTP/1.1 200"):
                return int(body.split()[b"chunked" in status])
        return 0

    async def until_answered(self, path: str, seconds: float) -> int:
        give_up = monotonic() + seconds
        while not (pid := await self.post(path, give_up - monotonic())) and monotonic() < give_up:
            await asyncio.sleep(0.2)
        return pid

    async def play(self, window: float, ask_problem: Callable[[], Awaitable[str]] | None) -> Outcome:
        """A hang is watched for `window` seconds at most."""
        case = self.case
        outcome = Outcome(await self.until_answered("pid", 60))
        for _ in range(5 * case.quick_at_first):
            if not await self.post("work", 30):
                raise RuntimeError(f"{case.__name__} does not work even before its trouble")
        async with asyncio.TaskGroup() as calls:
            Path(self.env["CASE_TRIPPED"]).touch()
            await self.post("trip", 30)
            with self._trouble_outside():
                outcome.tripped_at = monotonic()
                give_up = outcome.tripped_at + window
                calling = calls.create_task(self._keep_calling(outcome))
                if case.hang:
                    while outcome.recovery == math.inf and monotonic() < give_up:
                        await asyncio.sleep(0.1)
                else:
                    await asyncio.sleep(_TROUBLE * self.hang_timeout)
                while ask_problem and (case.outside or case.hang) and outcome.recovery == math.inf:
                    outcome.problem = await ask_problem()
                    if outcome.problem or monotonic() > give_up:
                        break
            if case.hang:  # calls go on until the fresh process has taken over
                while await self.post("pid", 1) in (0, outcome.first_pid) and monotonic() < give_up:
                    await asyncio.sleep(0.2)
            else:
                await asyncio.sleep(self.hang_timeout / 2)
                outcome.last_pid = await self.until_answered("pid", window)
            calling.cancel()
        return outcome

    def _trouble_outside(self) -> contextlib.AbstractContextManager[None]:
        match self.case.outside:
            case "lock":
                return self.database.locked(self.env["CASE_TABLE"])
            case "stop":
                return self.database.stopped()
            case "silence":
                return self.network.silent()
            case "drop":
                self.network.drop()
        return contextlib.nullcontext()

    async def _keep_calling(self, outcome: Outcome) -> None:
        patience = None if self.case.callers == "wait" else _GIVE_UP_SECONDS
        header = "call-timeout: 1\r\n" * (self.case.callers == "set a timeout")

        async def call() -> None:
            sent = monotonic()
            pid = await self.post("work", patience, header)
            outcome.replies.append(Reply(sent, monotonic(), pid))

        async with asyncio.TaskGroup() as calls:
            for number in itertools.count():
                await asyncio.sleep(outcome.tripped_at + number / self.case.rate - monotonic())
                calls.create_task(call())


@contextlib.asynccontextmanager
async def scenes(
    cases: Sequence[type[Case]], hang_timeout: float, folder: Path
) -> AsyncIterator[list[Scene]]:
    async with contextlib.AsyncExitStack() as stack:
        shared, made = stack.enter_context(postgres()), []
        for case in cases:
            database = stack.enter_context(postgres()) if case.outside == "stop" else shared
            database.run(f"create table {(table := next(_tables))} (id int)")
            network = Network()
            env = {
                "CASE": case.__name__,
                "CASE_HOST": case.host,
                "CASE_DATABASE": database.url(await stack.enter_async_context(network.proxy(database.port))),
                "CASE_TABLE": table,
                "CASE_UPSTREAM": str(await stack.enter_async_context(network.http_server())),
                "CASE_HANG_TIMEOUT": str(hang_timeout),
                "CASE_TRIPPED": str(folder / f"{table}.tripped"),
            }
            made.append(Scene(case, hang_timeout, database, network, env))
        yield made
