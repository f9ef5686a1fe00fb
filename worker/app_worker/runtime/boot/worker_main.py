"""A worker's life: open the link, be assigned an app, load it, serve it, and exit."""

import asyncio
import atexit
import contextlib
import contextvars
import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

from app_protos.link_pb2 import FAILED, Assignment
from app_protos.transport.link import Link
from app_protos.transport.link_stream import Dialling
from app_protos.transport.slate import Slate
from app_worker.app import App
from app_worker.runtime import patches
from app_worker.runtime.adapters.wsgi import wsgi_call
from app_worker.runtime.boot import fork_guard
from app_worker.runtime.boot.control import receive
from app_worker.runtime.loading import app_loading
from app_worker.runtime.patches import tagged_output
from app_worker.runtime.patches.imports import pinning, sharing
from app_worker.runtime.routes import route_readers
from app_worker.runtime.worker import Worker
from app_worker.threads import forks
from app_worker.threads.loop import Loop, new_loop
from app_worker.threads.pool import DEFAULT, Pools


def run(control: socket.socket, link_fd: int, loop_setting: str, app: App | None) -> NoReturn:
    """Be a worker until exit. `app` is given only if the template imported it, under `preload_app`.

    Two more messages come on `control`: one with the assignment, and one when the app's code is to run.
    """
    if app is None:
        tagged_output.capture()
    loop = new_loop(Pools.fallback, loop_setting)
    # An app may use the current loop and close it as it is imported, like a script. Ignore that, since the
    # worker needs this loop until it exits.
    loop.close = lambda: None  # type: ignore[method-assign]
    asyncio.set_event_loop(loop)
    assigned: asyncio.Future[bytes] = loop.create_future()
    link = Link(lambda _, payload: assigned.set_result(payload))
    carrying = loop.create_task(_carry(link, link_fd), name="link")
    assignment = Assignment.FromString(loop.run_until_complete(assigned))
    start, (slate_fd, code_fd) = receive(control)
    pinning.use(code_fd)
    pid, slate = os.getpid(), Slate(slate_fd)
    fork_guard.guard(loop, link, link_fd, slate)
    try:
        # Outside the loop, so that an app may call `asyncio.run` as it is imported.
        with pinning.starting(start["pinned"]), sharing.loading_app(start["pinned"]):
            if app:  # preloaded, so a spare can do this much before it is needed
                worker = Worker(app, assignment, loop, link, slate)
                route_readers.list_routes(app.wsgi or app.asgi)  # fills caches that the first request needs
            with control:
                control.setblocking(True)  # a preloaded app may have set a default timeout
                receive(control)
            pinning.resume()
            with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name:  # what `top` shows
                name.write(assignment.name)
            if not app:
                app = load(assignment, start["directory"], loop)
                forks.exit_if_forked(pid, None)
                worker = Worker(app, assignment, loop, link, slate)
    except BaseException as error:
        link.send(0, FAILED, app_loading.describe_failure(error).encode())
    else:
        tagged_output.show_django_errors()
        if app.wsgi is not None and worker.loop.pools.threads_of(DEFAULT).width == 1:
            _serve_with_views_on_main_thread(worker, carrying)
        _serve(worker, carrying, _exit_now)
    _await_kill(loop, carrying)


def _serve(worker: Worker, carrying: asyncio.Task[None], finish: Callable[[int], NoReturn]) -> NoReturn:
    if worker.loop.run_until_complete(worker.serve()):
        worker.loop.run_until_complete(worker.stop_remaining_work())
        finish(0)
    _await_kill(worker.loop, carrying)


def _serve_with_views_on_main_thread(worker: Worker, carrying: asyncio.Task[None]) -> NoReturn:
    """Run views on this thread, as gunicorn's sync worker does, and the loop on another.

    An app with one thread may use signals in its views, and objects that are bound to the main thread.
    """
    loop, threads = worker.loop, worker.loop.pools.threads_of(DEFAULT)

    async def exit_on_main_thread(code: int) -> None:
        if not any(job.thread == threading.main_thread().ident for job in threads.ledger.running()):
            await threads.submit("exit", _exit_now, (code,)).result  # `atexit` handlers use those objects too

    def finish(code: int) -> NoReturn:
        loop.run_until_complete(exit_on_main_thread(code))
        _exit_now(code)

    def run_loop() -> None:
        try:
            asyncio.set_event_loop(loop)
            _serve(worker, carrying, finish)
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    run_jobs = threads.adopt_thread()
    wsgi_call.keep_context_of_this_thread()
    asyncio.set_event_loop(asyncio.new_event_loop())  # for views that run a loop of their own
    threading.Thread(target=contextvars.copy_context().run, args=[run_loop], name="loop").start()
    run_jobs()
    _exit_now(1)


def _await_kill(loop: Loop, carrying: asyncio.Task[None]) -> NoReturn:
    """After a failed start, keep the link going. The front kills this process once it has the traceback."""
    sys.stdout.flush()
    loop.run_until_complete(carrying)
    _exit_now(1)


def embed(
    assignment: Assignment, loop_setting: str, slate_fd: int
) -> tuple[asyncio.AbstractEventLoop, Link, Callable[[], Coroutine[Any, Any, bool]]]:
    """For `supervisor dev`: load the app in this process. The caller runs the loop and the link."""
    patches.count_foreign_work()
    loop = new_loop(Pools.fallback, loop_setting)
    link = Link(lambda _, __: None)
    try:
        worker = Worker(load(assignment, assignment.directory, loop), assignment, loop, link, Slate(slate_fd))
    except Exception as error:
        sys.exit(app_loading.describe_failure(error))
    worker.beats.report_blocking = False  # a breakpoint blocks the loop on purpose
    return loop, link, worker.serve


def load(assignment: Assignment, directory: str, loop: Loop | None) -> App:
    """Import the app. Its pools come first, since it may use them as it is imported."""
    Pools.fallback = Pools(assignment.name, assignment.threads, assignment.pools, assignment.max_offloads)
    if loop:
        loop.pools = Pools.fallback
    app = app_loading.load(assignment, directory)
    if loop:
        asyncio.set_event_loop(loop)  # `asyncio.run` in the import unsets it
    return app


async def _carry(link: Link, link_fd: int) -> None:
    """Carry the link's frames. The worker exits when that ends."""
    try:
        loop, sock = asyncio.get_running_loop(), socket.socket(fileno=link_fd)
        _, stream = await loop.create_unix_connection(lambda: Dialling(link), sock=sock)
        if broken := await stream.closed:
            raise broken
    except BaseException as error:
        print(f"the link to the front broke: {error!r}", file=sys.stderr)
    os._exit(1)


def _exit_now(code: int) -> NoReturn:
    """Exit without Python's usual wait for every thread, which a strand would block."""
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
