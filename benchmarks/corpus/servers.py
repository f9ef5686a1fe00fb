"""Run the cases side by side under the supervisor, or under gunicorn."""

import asyncio
import contextlib
import inspect
import json
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic
from typing import Any, NamedTuple

import psutil

from benchmarks import stacks
from benchmarks.corpus.case import Case
from benchmarks.corpus.playing import Outcome, Scene, scenes

APP = "benchmarks.corpus.served:app"
GUNICORN = {
    "sync": [],
    "gthread": ["--threads", "8"],
    "uvicorn": ["--worker-class", "uvicorn_worker.UvicornWorker"],
}


class Run(NamedTuple):
    outcomes: dict[str, Outcome]
    incidents: list[dict[str, Any]]


async def _staggered(
    made: Sequence[Scene], gap: float, play: Callable[[Scene], Awaitable[Outcome]]
) -> dict[str, Outcome]:
    """Troubles start one after another, so that workers don't all start at once."""

    async def one(index: int, scene: Scene) -> tuple[str, Outcome]:
        await asyncio.sleep(index * gap)
        return scene.case.__name__, await play(scene)

    for scene in made:
        await scene.until_answered("pid", 120)
    return dict(await asyncio.gather(*(one(index, scene) for index, scene in enumerate(made))))


async def under_supervisor(
    cases: Sequence[type[Case]], hang_timeout: float, window: float, gap: float, await_incidents: bool = False
) -> Run:
    with stacks.empty() as stack:
        async with scenes(cases, hang_timeout, stack.folder) as made:
            lines = [
                "[server]",
                *(f'{key} = "127.0.0.1:{getattr(stack, key)}"' for key in ("grpc", "http", "metrics")),
            ]
            lines += ["[defaults]", f"directory = {json.dumps(str(stacks.ROOT))}", f'app = "{APP}"']
            lines += [f"hang_timeout = {hang_timeout}"]
            for scene in made:
                name = scene.case.__name__.lower()
                scene.port, scene.prefix = stack.http, f"/{name}"
                lines += [
                    f"[apps.{name}.env]",
                    *(f"{key} = {json.dumps(text)}" for key, text in scene.env.items()),
                ]
            (stack.folder / "apps.toml").write_text("\n".join(lines))
            stack.start(stacks.BIN / "supervisor", "serve", "--apps", stack.folder / "apps.toml")

            async def command(*arguments: str) -> Any:
                return json.loads(await asyncio.to_thread(stack.command, *arguments, "--json"))

            async def play(scene: Scene) -> Outcome:
                async def ask_problem() -> str:
                    await asyncio.sleep(0.5)
                    apps = (await command("status"))["apps"]
                    return str(next(app["problem"] for app in apps if app["name"] == scene.prefix[1:]))

                return await scene.play(window, ask_problem)

            outcomes = await _staggered(made, gap, play)
            # A worker that is using CPU may finish its calls before its incident is written.
            cured = {
                case.__name__.lower()
                for case in cases
                if case.hang and outcomes[case.__name__].recovery < window
            }
            give_up = monotonic() + window * await_incidents
            while True:
                incidents = await command("incidents")
                if cured <= {incident["app"] for incident in incidents} or monotonic() > give_up:
                    return Run(outcomes, incidents)
                await asyncio.sleep(1)


def can_run(case: type[Case], worker: str) -> bool:
    """gunicorn's sync and gthread workers run no async code, and none of its workers runs a handler."""
    is_async = any(inspect.iscoroutinefunction(step) for step in (case.start, case.work, case.trip))
    needs_asgi = is_async or case.after_trip is not Case.after_trip
    return case.host != "handler" and (worker == "uvicorn" or not needs_asgi)


async def under_gunicorn(
    cases: Sequence[type[Case]], worker: str, hang_timeout: float, window: float, gap: float
) -> dict[str, Outcome]:
    """One server for each case, with one worker. The case runs in a framework that the worker can host."""
    hosts = {"flask": "fastapi", "django_wsgi": "django"}
    if worker != "uvicorn":
        hosts = {asgi: wsgi for wsgi, asgi in hosts.items()}
    with stacks.empty() as shared, contextlib.ExitStack() as closing:
        async with scenes(
            [case for case in cases if can_run(case, worker)], hang_timeout, shared.folder
        ) as made:
            servers = {}
            for scene in made:
                own = closing.enter_context(contextlib.ExitStack())
                stack = own.enter_context(stacks.empty())
                scene.port, servers[scene.case] = stack.http, (stack, own)
                env = scene.env | {
                    "CASE_HOST": hosts.get(scene.case.host, scene.case.host),
                    "HOME": str(stack.folder),
                }
                stack.start(
                    stacks.BIN / "gunicorn", f"-b127.0.0.1:{stack.http}", *GUNICORN[worker], APP, env=env
                )

            async def play(scene: Scene) -> Outcome:
                stack, own = servers[scene.case]
                with own:  # ended at once, since a hung one may be spinning
                    playing = asyncio.create_task(scene.play(window, None))
                    # The children of a worker that gunicorn kills live on, outside its family.
                    seen: set[psutil.Process] = set()
                    own.callback(_kill, stack, seen)
                    while not playing.done():
                        seen.update(stack.family())
                        await asyncio.wait([playing], timeout=5)
                    return playing.result()

            return await _staggered(made, gap, play)


def _kill(stack: stacks.Stack, seen: set[psutil.Process]) -> None:
    stack.processes[0].suspend()  # or it would replace the worker that is killed
    for process in {*seen, *stack.family()}:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
