"""Start programs, and clear up after each."""

import asyncio
import contextlib
import marshal
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from app_protos.process import marks
from app_protos.process.memory_files import memory_file
from app_supervisor.config.settings import AppSettings
from app_supervisor.processes import StartError
from app_supervisor.processes.children.child import Child
from app_supervisor.processes.children.child_output import LineSink
from app_supervisor.processes.children.children import Children
from app_supervisor.processes.code import Code
from app_supervisor.processes.environment import exec_request, passed_on
from app_supervisor.processes.programs.program import OnLine, Program

# The interpreter itself, which is still there once an upgrade has removed our virtualenv.
_PYTHON = (os.path.realpath(sys.executable), "-S", "-P")
_KILL_MARKED = (
    "import sys; sys.path.append(sys.argv[1]); from app_protos.process import marks; "
    "marks.kill_marked(range(*map(int, sys.argv[2:])))"
)


class ProgramStarter:
    def __init__(
        self, tasks: TaskGroup, children: Children, runtime: Path, inherited: Mapping[str, str], log: LineSink
    ) -> None:
        self._tasks = tasks
        self._children = children
        self._runtime = runtime
        self._inherited = inherited
        self._own_env = passed_on(inherited, None, None, None)  # for our helpers: it has no tokens
        self._log = log
        self._programs: set[Program] = set()  # until each is gone
        self._sentinel: Child | None = None
        self._keeps_sentinel = False  # even while no program runs

    async def start(
        self,
        name: str,
        settings: AppSettings,
        words: Sequence[str],
        code: Code,
        *,
        env: Mapping[str, str] = {},
        on_line: OnLine | None = None,
        logged: bool = True,
    ) -> Program:
        """See `RunProgram`."""
        try:
            self._children.restore_files()
            request = exec_request(settings, words, code, self._inherited)
            program = Program(self._children, settings.user, code, self._log if logged else None, on_line)
        except (OSError, KeyError) as error:  # KeyError: the user has been removed
            raise StartError(f"can't start {words[0]}: {error}") from None
        child = program.child
        child.output.app = name
        # Python holds back what it prints to a pipe, and would lose that in a crash.
        request["env"] = {"PYTHONUNBUFFERED": "1", **request["env"], **env, marks.VARIABLE: str(child.mark)}
        request["die_with"] = os.getpid()

        async def spawn() -> int:
            with open(memory_file("request"), "r+b") as file:
                marshal.dump(({marks.RLIMIT_LOCKS: child.mark}, request), file)
                file.seek(0)
                fds = [file.fileno(), child.far_end]
                script = str(self._runtime / "app_protos/process/program_exec.py")
                return child.spawn([*_PYTHON, script, *map(str, fds)], pass_fds=fds, env=self._own_env)

        self._programs.add(program)
        self._tasks.start_soon(self._clear_up_after, program)
        try:
            await self._children.start(child, spawn)
            self._sentinel = self._sentinel or await self._start_sentinel()
            if settings.nice is not None:
                child.set_session_nice(settings.nice)
            if problem := await _wait_for_exec(child):
                raise StartError(problem)
        except BaseException as error:
            await program.end()
            if isinstance(error, OSError):
                raise StartError(f"can't start {words[0]}: {error}") from None
            raise
        return program

    async def keep_sentinel(self) -> bool:
        """Have the sentinel run from now on, for workers' sake. Returns False if there can be none."""
        self._keeps_sentinel = True
        self._sentinel = self._sentinel or await self._start_sentinel()
        return bool(self._sentinel)

    async def _clear_up_after(self, program: Program) -> None:
        try:
            await self._clear_up(program.child)
        finally:  # even as the front exits, since `Program.end` waits behind a shield
            program.gone.set_result(None)
        self._programs.remove(program)
        if self._sentinel and not (self._programs or self._keeps_sentinel):
            self._sentinel.kill()
            self._sentinel = None

    async def _clear_up(self, child: Child) -> None:
        await asyncio.wait([child.exited])
        if child is self._sentinel:  # the next program starts another
            self._sentinel = None
        await self._children.clean_up(child)
        child.close()

    async def _start_sentinel(self) -> Child | None:
        """Start a process that kills what programs started, should the front and the parent die together.

        It waits as a shell, which costs a fraction of a Python's memory, for its socket to be closed.
        """
        own, child = self._children.marks, self._children.new(None, forked=False)
        kill = [*_PYTHON, "-c", _KILL_MARKED, str(self._runtime), str(own.start), str(own.stop)]

        async def spawn() -> int:
            words = ["/bin/sh", "-c", 'read _; exec "$@"', "sh", *kill]
            return child.spawn(words, stdin=child.far_end, env=self._own_env)

        self._tasks.start_soon(self._clear_up, child)
        with contextlib.suppress(FileNotFoundError):  # an image with no shell goes without
            await self._children.start(child, spawn)
            return child
        return None


async def _wait_for_exec(child: Child) -> str:
    """Return why the program could not be run, or "" once it runs."""
    with child.channel.dup() as channel:  # the child's own is closed once it is gone
        await anyio.wait_readable(channel.fileno())
        return channel.recv(4096).decode(errors="replace")
