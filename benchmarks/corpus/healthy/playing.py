"""Play healthy cases under several servers at once, and compare what happened."""

import asyncio
import contextlib
import itertools
import re
import sys
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import aiohttp

from benchmarks import stacks
from benchmarks.corpus.dependencies import Postgres, postgres, reserved_port
from benchmarks.corpus.healthy.case import Healthy
from benchmarks.corpus.healthy.visit import FAILED, GAVE_UP, Visit
from benchmarks.corpus.hosting import supervised

_MODULE = "benchmarks.corpus.healthy.served"
_THREADS = 32  # for each server that has a pool, so that waiting calls leave room for the one that ends them
_USUAL_COMMANDS = {
    "uvicorn": f"uvicorn {_MODULE}:app --port {{port}}",
    "gunicorn": f"gunicorn {_MODULE}:app --threads {_THREADS} --bind 127.0.0.1:{{port}}",
    "grpcio": f"{_MODULE} {{port}} {_THREADS}",
}
_PLAYED = "played to the end"
_LONGEST_PLAY = 10  # times hang_timeout
_GAP_SECONDS = 0.2  # between the starts of two cases


class Record(NamedTuple):
    """All that callers and the outside world saw of one app."""

    replies: list[str]
    starts: int
    effects: Counter[str]


@dataclass
class Copy:
    """One case under one server."""

    case: type[Healthy]
    effects: Path
    database: Postgres | None
    env: dict[str, str]
    port: int = 0
    prefix: str = ""


Server = Callable[[Sequence[Copy]], contextlib.AbstractAsyncContextManager[None]]


@contextlib.asynccontextmanager
async def usual_servers(copies: Sequence[Copy]) -> AsyncIterator[None]:
    with stacks.empty() as stack, contextlib.ExitStack() as ports:
        for copy in copies:
            copy.port = ports.enter_context(reserved_port())
            command = _USUAL_COMMANDS[copy.case.server].format(port=copy.port).split()
            stack.start(sys.executable, "-m", *command, env=copy.env | {"HOME": str(stack.folder)})
        for copy in copies:
            await asyncio.to_thread(stack.wait_for, copy.effects.exists)
        await asyncio.to_thread(stack.wait_for, lambda: all(stacks.listens(copy.port) for copy in copies))
        yield


def supervisor(hang_timeout: float) -> Server:
    @contextlib.asynccontextmanager
    async def serve(copies: Sequence[Copy]) -> AsyncIterator[None]:
        settings = {copy.case.__name__: {"env": copy.env, "threads": _THREADS} for copy in copies}
        async with supervised(f"{_MODULE}:app", hang_timeout, settings) as ours:
            for copy in copies:
                copy.port = ours.stack.grpc if copy.case.server == "grpcio" else ours.stack.http
                copy.prefix = f"/{copy.case.__name__}"
            yield

    return serve


async def play(
    cases: Sequence[type[Healthy]], hang_timeout: float, *servers: Server
) -> dict[str, list[Record]]:
    """Each case's records, one for each server. `hang_timeout` only sets the length of the cases' waits."""
    async with contextlib.AsyncExitStack() as stack:
        sides = [[_prepare(case, hang_timeout, stack) for case in cases] for _ in servers]
        for server, copies in zip(servers, sides, strict=True):
            await stack.enter_async_context(server(copies))

        async def play_case(index: int) -> list[Record]:
            await asyncio.sleep(index * _GAP_SECONDS)
            return await asyncio.gather(*(_play(copies[index], hang_timeout) for copies in sides))

        records = await asyncio.gather(*map(play_case, range(len(cases))))
        return {case.__name__: found for case, found in zip(cases, records, strict=True)}


def _prepare(case: type[Healthy], hang_timeout: float, stack: contextlib.AsyncExitStack) -> Copy:
    effects = Path(stack.enter_context(tempfile.TemporaryDirectory()), "effects")
    database = stack.enter_context(postgres()) if case.needs_database else None
    env = {
        "CASE": f"{case.__module__}:{case.__name__}",
        "CASE_HANG_TIMEOUT": str(hang_timeout),
        "CASE_EFFECTS": str(effects),
        "CASE_DATABASE": database.url() if database else "",
    }
    return Copy(case, effects, database, env)


async def _play(copy: Copy, hang_timeout: float) -> Record:
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector) as http:
        visit = Visit(copy.port, copy.prefix, hang_timeout, http, copy.database)

        async def play_to_the_end() -> str:
            await copy.case().play(visit)
            await asyncio.gather(*visit.calls[1:])
            return _PLAYED

        await visit.start(play_to_the_end(), _LONGEST_PLAY)
        for call in visit.calls:
            call.cancel()
        replies = [call.result() if call.done() and not call.cancelled() else FAILED for call in visit.calls]
    effects = Counter(copy.effects.read_text().splitlines())
    return Record(replies, effects.pop("start"), effects)


def flaws(case: type[Healthy], usual: Record) -> list[str]:
    """The replies that show that a case did not work even under its usual server, and so proves nothing."""
    played, *replies = usual.replies
    bad = rf"{FAILED}|[345]\d\d " + f"|{GAVE_UP}" * (not case.may_be_tried)
    return [played] * (played != _PLAYED) + [reply for reply in replies if re.match(bad, reply)]


def differences(case: type[Healthy], usual: Record, ours: Record) -> list[str]:
    """How `ours` differs from `usual`, in words."""
    found = []
    if ours.starts != usual.starts and not case.may_be_tried:
        found.append(f"{ours.starts} starts")
    for expected, got in itertools.zip_longest(usual.replies, ours.replies, fillvalue="no call"):
        # A call that is lost anyway may be lost to a trial, with an error of the supervisor's own.
        is_lost_anyway = expected == GAVE_UP and got.startswith(("502", "503", "504"))
        if got != expected and not is_lost_anyway:
            found.append(f"{got!r} in place of {expected!r}")
    found += [f"a further {effect!r}" for effect in ours.effects - usual.effects]
    return found + [f"no {effect!r}" for effect in usual.effects - ours.effects]
