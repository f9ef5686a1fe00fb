"""All of the front's processes: which descendant is whose, and clearing up after each one that dies."""

import asyncio
import contextlib
import logging
import os
import pwd
import sys
from collections.abc import Awaitable, Callable, Mapping
from time import monotonic

from anyio import to_thread
from anyio.abc import TaskGroup

from app_protos.process import marks
from app_supervisor.host.folders import RunFolder
from app_supervisor.processes.children.child import Child
from app_supervisor.processes.children.child_output import LineSink
from app_supervisor.processes.children.reaper import OnExit, Reaper
from app_supervisor.processes.environment import passed_on

log = logging.getLogger("app_supervisor")

# The interpreter itself, which is still there once an upgrade has removed our virtualenv.
BARE_PYTHON = (os.path.realpath(sys.executable), "-S", "-P")
_SENTINEL = (
    "import sys; sys.stdin.read(); sys.path.append(sys.argv[1]); from app_protos.process import marks; "
    "marks.kill_marked(range(*map(int, sys.argv[2:])))"
)
_SWEEP_DELAY = 0.015  # so that a crashed worker's replacement has the CPU first
_SWEEP_RETRY_SECONDS = 0.1
_SWEEP_TRIES = 100


class Children:
    def __init__(
        self, tasks: TaskGroup, folder: RunFolder, inherited: Mapping[str, str], output_log: LineSink
    ) -> None:
        self.folder = folder
        self.runtime = folder.copy_runtime()
        self.inherited = inherited
        self.helper_env = passed_on(inherited, None, None, None)  # it has no tokens
        self.output_log = output_log
        self.by_mark: dict[int, Child] = {}  # a child stays here until it is gone
        self._tasks = tasks
        self._marks = marks.new_range()
        self._next_marks = iter(self._marks)
        self._sentinel: Child | None = None
        self._unswept: set[int] = set()  # the marks of dead children whose descendants may still live
        self._sweeping = asyncio.Lock()
        self._reaper = Reaper(self._find_owner)

    def new(self, user: str | None, forked: bool = True, output_log: LineSink | None = None) -> Child:
        """Return the handle for a new process.

        The caller must `clear_up` after it, even if it never starts.
        """
        uid = pwd.getpwnam(user).pw_uid if user else os.geteuid()
        minded = forked and not self._reaper.adopts
        child = Child(next(self._next_marks), output_log or self.output_log, uid, minded)
        self.by_mark[child.mark] = child
        return child

    async def start(self, child: Child, begin: Callable[[], Awaitable[int]]) -> None:
        """`begin` makes the process, and returns its pid. If it raises, the child counts as exited."""
        began = monotonic()
        try:
            if overdue := self._unswept - self.by_mark.keys():
                await self._sweep_if_needed(overdue)
            if self._sentinel is None or self._sentinel.exited.done():
                await self._start_sentinel()
            pid = await begin()
        except BaseException:
            child.on_exit(1, 0)
            raise
        if not child.minder:
            self._reaper.watch(pid, began, child.on_exit)
        child.on_start(pid)

    async def _start_sentinel(self) -> None:
        """Start a process that kills all that is marked, should the front and the parent die together.

        It waits for its socket to be closed, and does so as a shell, for a fraction of a Python's memory.
        """
        own = self._marks
        words = [*BARE_PYTHON, "-c", _SENTINEL, str(self.runtime), str(own.start), str(own.stop)]
        if os.access("/bin/sh", os.X_OK):
            words = ["/bin/sh", "-c", 'read _; exec "$@"', "sh", *words]
        child = self._sentinel = self.new(None, forked=False)
        self._tasks.start_soon(self.clear_up, child)
        try:
            await self.start(child, lambda: child.spawn(words, stdin=child.far_end, env=self.helper_env))
        except OSError as error:  # as where a security policy forbids shells
            log.warning(
                "can't run %s, so apps' children may outlive a killed supervisor: %s", words[0], error
            )

    async def clear_up(self, child: Child) -> None:
        """Wait for a child to exit, and kill what it left running. It is then `gone`, even if cancelled.

        A front with no descriptor to look with keeps trying, but not so long as to hold up its own exit.
        After that, the next `start` must do it first.
        """
        try:
            await asyncio.wait([child.exited])
            if self._reaper.may_have_orphans():
                await asyncio.sleep(_SWEEP_DELAY)
                self._unswept.add(child.mark)
                await self._keep_sweeping(child)
            self._reaper.reap()  # so that their CPU time is counted
            del self.by_mark[child.mark]
        finally:
            child.on_gone()

    async def _keep_sweeping(self, child: Child) -> None:
        for failures in range(_SWEEP_TRIES):
            try:
                return await self._sweep_if_needed({child.mark})
            except OSError as error:
                if not failures:
                    log.warning("can't look for what process %d left, and will retry: %s", child.pid, error)
            await asyncio.sleep(_SWEEP_RETRY_SECONDS)

    async def _sweep_if_needed(self, wanted: set[int]) -> None:
        async with self._sweeping:  # a sweep reads all of /proc, so children that die together share one
            if wanted & (dead := set(self._unswept)):
                if survivors := await to_thread.run_sync(self._sweep, dead):
                    log.warning("a dead process left others that SIGKILL has not ended: %s", survivors)
                self._unswept -= dead

    def _sweep(self, dead: set[int]) -> list[int]:
        def choose(processes: Mapping[int, marks.Process]) -> list[int]:
            left = {pid: mark for pid, mark in self.family(processes).items() if mark in dead}
            for pid, mark in left.items():
                if not processes[pid].dead and (child := self.by_mark.get(mark)):
                    child.left_others = True
            return list(left)

        return marks.kill(choose)

    def kill_all(self) -> None:
        """Kill every child and its descendants. Blocks for a second at most."""
        with contextlib.suppress(OSError):
            marks.kill(self.family, patience=1)

    def family(self, processes: Mapping[int, marks.Process]) -> dict[int, int]:
        """The mark of every process that descends from a child, by pid. Any thread may call this."""
        children, front = list(self.by_mark.values()), os.getpid()
        living = {child.pid: child.mark for child in children if not child.exited.done()}
        known = {child.mark for child in children} | self._unswept
        marked = {}
        for pid, process in processes.items():
            if process.parent == front:
                mark = living.get(pid) or marks.mark_of_orphan(pid, known)
            else:  # where we can't adopt orphans, they may be anyone's children
                mark = 0 if self._reaper.adopts else living.get(pid) or marks.mark_of(pid, known)
            if mark:
                marked[pid] = mark
        return marks.with_descendants(marked, processes)

    def living_in_tree(self, child: Child) -> list[int]:
        """The pids of a child and its descendants. This blocks, and any thread may call it."""
        processes = marks.list_processes()
        return [
            pid
            for pid, mark in self.family(processes).items()
            if mark == child.mark and not processes[pid].dead
        ]

    def _find_owner(self, pid: int) -> OnExit | None:
        with contextlib.suppress(OSError):
            if child := self.by_mark.get(marks.mark_of_orphan(pid, self.by_mark)):
                return child.add_cpu
        return None
