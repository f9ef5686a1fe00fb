"""A worker that a template forks. It is blank until it is assigned an app."""

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path

import psutil

from app_protos.link_pb2 import ASSIGN, Assignment
from app_protos.transport.link_stream import Answering
from app_protos.transport.slate import Slate, slate_file
from app_supervisor.config.settings import AppSettings
from app_supervisor.processes import StartError, describe_exit
from app_supervisor.processes.children.child import Child
from app_supervisor.processes.children.children import Children
from app_supervisor.processes.code import Code
from app_supervisor.processes.workers.worker_handle import WorkerHandle, slots_for


class ForkedWorker(WorkerHandle):
    """Run `run` as a task. Then `wait_until_linked`, `assign`, `begin` and `ready`, in that order."""

    def __init__(self, children: Children, user: str | None, fork: Callable[[Child], Awaitable[int]]) -> None:
        super().__init__()
        self.child = children.new(user)
        self.exited = self.child.exited
        self.settings: AppSettings | None = None  # once it is assigned
        self.has_begun = False
        self.resources = contextlib.ExitStack()  # what `close` frees
        self._children = children
        self._fork = fork
        self._stream = Answering(self.link)
        # Resolves to why the fork failed, or to "".
        self._forked: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._waits: dict[int, int] = {}  # by thread, in nanoseconds
        self._waited = 0

    async def run(self) -> None:
        """The worker's process, from its fork until it is `gone`."""
        # A worker without a link is useless, though it is nearly always dead already.
        self._stream.closed.add_done_callback(lambda _: self.kill())
        try:
            await self._children.start(self.child, self._link_and_fork)
        except (StartError, OSError) as error:
            self._forked.set_result(str(error))
        else:
            self.pid = self.child.pid
            self._forked.set_result("")
        await self._children.clear_up(self.child)
        if self._stream.attached.done():
            await asyncio.wait([self._stream.closed], timeout=1)
        self.gone.set_result(None)

    async def _link_and_fork(self) -> int:
        """The fork's first message makes it a worker, and brings its end of the link."""
        ours, theirs = socket.socketpair()
        with theirs:
            await asyncio.get_running_loop().create_unix_connection(lambda: self._stream, sock=ours)
            socket.send_fds(self.child.channel, [b'{"do": "work"}'], [theirs.fileno()])
        return await self._fork(self.child)

    async def wait_until_linked(self) -> None:
        """Wait until the worker has opened its link and its pid is known, which happen in either order."""
        for step in (self._forked, self._stream.attached):
            if not step.done():
                await self._wait_for(step)
        if self.exited.done():
            how = describe_exit(self.exited.result())
            raise StartError(self._forked.result() or f"the new worker {how} before it had reached the front")

    def assign(self, assignment: Assignment, settings: AppSettings, code: Code, pinned: bool) -> None:
        """Give the worker its app, slate and code. It runs none of the app's code until `begin`."""
        self.code, self.settings = code, settings
        self.child.output.app = assignment.name
        if settings.nice is not None:
            self._set_nice(settings.nice)
        code_fd = self.resources.enter_context(code.opened())
        slate_fd = slate_file(slots_for(settings))
        try:
            self.slate = Slate(slate_fd)
            self.resources.callback(self.slate.close)
            self.link.use_rings(self.slate.to_worker, self.slate.to_front)
            message = json.dumps({"pinned": pinned, "directory": settings.directory})
            socket.send_fds(self.child.channel, [message.encode()], [slate_fd, code_fd])
        finally:
            os.close(slate_fd)
        self.link.send(0, ASSIGN, assignment.SerializeToString())

    def begin(self) -> None:
        self.has_begun = True
        with self.child.channel, contextlib.suppress(ConnectionError):  # its exit will say more
            self.child.channel.send(b"{}")

    def _set_nice(self, nice: int) -> None:
        """Set the worker's priority. The front does it, since an app's `user` may not raise its own."""
        try:
            for thread in self.child.threads():  # on Linux each thread has its own priority
                with contextlib.suppress(ProcessLookupError):
                    os.setpriority(os.PRIO_PROCESS, thread, nice)
        except PermissionError:
            own = os.getpriority(os.PRIO_PROCESS, 0)
            raise StartError(f"nice = {nice} is below the supervisor's {own}, which needs root") from None
        self.child.set_session_nice(nice)

    @property
    def memory(self) -> int:
        return self.child.memory

    @property
    def cpu_total(self) -> float:
        return self.child.cpu_total

    def cpu_seconds(self) -> float:
        with contextlib.suppress(psutil.Error, OSError):
            return sum(psutil.Process(self.pid).cpu_times()[:2])
        return 0

    def cpu_wait_seconds(self) -> float:
        waits = {}
        for thread in self.child.threads():
            waits[thread] = before = self._waits.get(thread, 0)
            with contextlib.suppress(OSError, IndexError):
                waits[thread] = int(Path(f"/proc/{self.pid}/task/{thread}/schedstat").read_bytes().split()[1])
            self._waited += max(0, waits[thread] - before)
        self._waits = waits
        return self._waited / 1e9

    def kill(self) -> None:
        self.child.kill()

    def close(self) -> None:
        self.resources.close()

    def catch_up(self) -> None:
        self.child.output.catch_up()

    async def dump_stacks(self, seconds: float) -> str:
        return await self.child.dump_stacks(seconds)
