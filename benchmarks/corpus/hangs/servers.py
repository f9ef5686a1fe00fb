"""Run plays side by side under the supervisor, or under gunicorn."""

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic
from typing import Any, NamedTuple

import psutil

from benchmarks import stacks
from benchmarks.corpus.dependencies import reserved_port
from benchmarks.corpus.hangs.callers import Caller
from benchmarks.corpus.hangs.case import Case
from benchmarks.corpus.hangs.playing import Outcome, Play, Scene, scenes
from benchmarks.corpus.hosting import supervised

APP = "benchmarks.corpus.hangs.served:app"
GUNICORN = {
    "sync": [],
    "gthread": ["--threads", "8"],
    "uvicorn": ["--worker-class", "uvicorn_worker.UvicornWorker"],
}


class Run(NamedTuple):
    outcomes: dict[Play, Outcome]
    incidents: list[dict[str, Any]]


async def _staggered(
    made: Sequence[Scene], gap: float, run: Callable[[Scene], Awaitable[Outcome]]
) -> dict[Play, Outcome]:
    """Troubles start one after another, so that workers don't all start at once."""

    async def one(index: int, scene: Scene) -> tuple[Play, Outcome]:
        await asyncio.sleep(index * gap)
        return scene.play, await run(scene)

    return dict(await asyncio.gather(*(one(index, scene) for index, scene in enumerate(made))))


async def under_supervisor(
    plays: Sequence[Play], hang_timeout: float, window: float, gap: float, await_incidents: bool = False
) -> Run:
    async with scenes(plays, hang_timeout) as made:
        settings = {
            one.play.name: {
                "env": one.env,
                "workers": one.play.case.workers,
                "exclusive": one.play.case.exclusive,
            }
            for one in made
        }
        async with supervised(APP, hang_timeout, settings) as ours:

            async def run(scene: Scene) -> Outcome:
                play, problems = scene.play, ours.problems[scene.play.name]

                def has_noticed(outcome: Outcome) -> bool:
                    if play.is_curable:
                        return ours.apps[play.name].pid not in (0, outcome.first_pid)
                    return bool(problems) or not (play.row or play.case.outside)

                problems.clear()  # of a slow start among so many
                outcome = await scene.run(Caller(ours.stack.http, f"/{play.name}"), window, has_noticed)
                outcome.problems = {said: when - outcome.tripped_at for said, when in problems.items()}
                return outcome

            outcomes = await _staggered(made, gap, run)
            # A worker that is using CPU may finish its calls before its incident is written.
            cured = {outcome.first_pid for outcome in outcomes.values() if outcome.recovery < window}
            give_up = monotonic() + window * await_incidents
            while True:
                incidents = await ours.incidents()
                if cured <= {incident["pid"] for incident in incidents} or monotonic() > give_up:
                    return Run(outcomes, incidents)
                await asyncio.sleep(1)


def can_run(case: type[Case], worker: str) -> bool:
    """gunicorn's sync and gthread workers run no async code, and none of its workers runs a handler."""
    is_async = any(inspect.iscoroutinefunction(step) for step in (case.start, case.work, case.trip))
    needs_asgi = is_async or (case.after_trip, case.add_routes) != (Case.after_trip, Case.add_routes)
    return case.host != "handler" and (worker == "uvicorn" or not needs_asgi)


async def under_gunicorn(
    plays: Sequence[Play], worker: str, hang_timeout: float, window: float, gap: float
) -> dict[Play, Outcome]:
    """One server for each play, with one worker. The case runs in a framework that the worker can host."""
    hosts = {"flask": "fastapi", "django_wsgi": "django"}
    if worker != "uvicorn":
        hosts = {asgi: wsgi for wsgi, asgi in hosts.items()}
    with contextlib.ExitStack() as closing:
        async with scenes([play for play in plays if can_run(play.case, worker)], hang_timeout) as made:
            servers = {}
            for scene in made:
                own = closing.enter_context(contextlib.ExitStack())
                stack, port = own.enter_context(stacks.empty()), own.enter_context(reserved_port())
                servers[scene.play] = stack, own, Caller(port)
                host = scene.play.case.host
                env = scene.env | {"CASE_HOST": hosts.get(host, host), "HOME": str(stack.folder)}
                stack.start(stacks.BIN / "gunicorn", f"-b127.0.0.1:{port}", *GUNICORN[worker], APP, env=env)
            for _, _, caller in servers.values():
                await caller.until_answered("pid", 120)

            async def run(scene: Scene) -> Outcome:
                stack, own, caller = servers[scene.play]

                def has_noticed(outcome: Outcome) -> bool:
                    return not scene.play.row or outcome.recovery < window

                with own:  # ended at once, since a hung one may be spinning
                    running = asyncio.create_task(scene.run(caller, window, has_noticed))
                    # The children of a worker that gunicorn kills live on, outside its family.
                    seen: set[psutil.Process] = set()
                    own.callback(_kill, stack, seen)
                    while not running.done():
                        seen.update(stack.family())
                        await asyncio.wait([running], timeout=5)
                    return running.result()

            return await _staggered(made, gap, run)


def _kill(stack: stacks.Stack, seen: set[psutil.Process]) -> None:
    stack.processes[0].suspend()  # or it would replace the worker that is killed
    for process in {*seen, *stack.family()}:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
