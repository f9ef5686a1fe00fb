"""What the commands that run apps share: the loop, the log, the launcher, and a front's signals."""

import asyncio
import contextlib
import json
import logging
import os
import resource
import signal
from collections.abc import AsyncIterator, Coroutine, Iterator
from time import monotonic_ns
from typing import TYPE_CHECKING, Any, Protocol

import anyio

from app_protos.errors import CallError
from app_supervisor.cli import INHERITED, CommandError
from app_supervisor.config import ConfigError
from app_supervisor.config.addresses import as_url
from app_supervisor.front import Front
from app_supervisor.host import folders
from app_supervisor.parent import protocol
from app_supervisor.processes import StartError
from app_supervisor.reporting.log.logs import Logs

if TYPE_CHECKING:
    from app_supervisor.processes.launcher import ForkingLauncher

log = logging.getLogger("app_supervisor")


class Lifecycle(Protocol):
    """The stages of a front's life, which differ between `serve` and `dev`."""

    async def begin(self) -> None: ...
    async def serve(self) -> None: ...
    async def retire(self) -> None: ...
    async def stop(self) -> None: ...
    def restore_admin_socket(self) -> None: ...
    def notify(self, message: str) -> None: ...


async def run_until_stopped(front: Front, lifecycle: Lifecycle, watch: bool) -> None:
    loop, until_stopped, replaced = asyncio.get_running_loop(), anyio.CancelScope(), asyncio.Event()

    wants_reload = asyncio.Event()

    def on_interrupt() -> None:
        if until_stopped.cancel_called:
            log.warning("stopping at once")
            for keeper in front.apps.everyone():
                keeper.stop("is shutting down", force=True)
        until_stopped.cancel()

    async def reload_when_asked() -> None:
        while True:
            await wants_reload.wait()
            wants_reload.clear()
            front.services.start("reload", reload)  # so that one slow deploy holds up no later reload

    async def reload() -> None:
        while front.upgrading:  # it would be refused, and nobody is there to ask again
            await anyio.sleep(0.05)
        lifecycle.restore_admin_socket()
        lifecycle.notify(f"RELOADING=1\nMONOTONIC_USEC={monotonic_ns() // 1000}")
        try:
            await front.reload()
        except (ConfigError, CallError) as error:
            log.error("nothing was reloaded:\n%s", error)
        lifecycle.notify("READY=1")

    async def watch_until_replaced() -> None:
        from app_supervisor.keeping.file_watch import watch as watch_files

        async with anyio.create_task_group() as watching:
            watching.start_soon(watch_files, front.apps, front.apps_file, reload)
            await replaced.wait()
            watching.cancel_scope.cancel()

    async with front.services.running():
        # A signal's handler runs outside any task, where anyio can't start one.
        loop.add_signal_handler(signal.SIGTERM, until_stopped.cancel)
        loop.add_signal_handler(signal.SIGINT, on_interrupt)
        loop.add_signal_handler(signal.SIGHUP, wants_reload.set)
        try:
            with until_stopped:
                await lifecycle.begin()
                _announce(front)
                front.services.start("wait for SIGHUP", reload_when_asked)
                if watch:
                    front.services.start("watch on files", watch_until_replaced)
                await lifecycle.serve()
                replaced.set()
                await lifecycle.retire()
                return
            log.info("shutting down; Ctrl-C stops without draining")
            await lifecycle.stop()
        except (StartError, folders.InUseError):
            await front.stop()  # the apps that did start end their lifespans
            raise


def _announce(front: Front) -> None:
    places = dict(front.listeners)
    if front.logs.as_json:
        text = json.dumps({"level": "INFO", "message": "listening", "listeners": places})
    else:
        http = as_url(places["http"], "https" if front.access.tls else "http")
        text = f"gRPC on {places['grpc']}, HTTP on {http}, status on {as_url(places['metrics'])}"
    with contextlib.suppress(OSError):
        os.write(1, f"{text}\n".encode())


def run_loop(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, None]) -> None:
    """Run `work` to its end. `asyncio.run` won't do: its clean-up waits for threads that may be stuck."""
    asyncio.set_event_loop(loop)
    with plain_errors():
        loop.run_until_complete(work)


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except folders.InUseError as error:
        raise CommandError(str(error)) from None


@contextlib.asynccontextmanager
async def logging_to_stderr(as_json: bool) -> AsyncIterator[Logs]:
    logs = Logs(as_json)
    logging.root.addHandler(logs)
    logging.captureWarnings(True)
    log.setLevel(logging.INFO)
    logging.getLogger("app_worker").setLevel(logging.INFO)  # it shares the process under `dev`
    logging.getLogger("watchfiles").setLevel(logging.ERROR)
    try:
        yield logs
    finally:
        logs.flush()


@contextlib.asynccontextmanager
async def forking(
    run_folder: folders.RunFolder, logs: Logs, import_only: bool = False
) -> AsyncIterator["ForkingLauncher"]:
    from app_supervisor.processes.launcher import ForkingLauncher  # Linux only, unlike `dev`

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # each worker takes six of the front's descriptors
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 20), most))
    inherited = {name: value for name, value in INHERITED.items() if not protocol.is_ours(name)}
    async with ForkingLauncher(run_folder, inherited, logs, import_only) as launcher:
        yield launcher
