"""Start a program."""

import marshal
import os
from collections.abc import Mapping, Sequence

import anyio
from anyio.abc import TaskGroup

from app_protos.process import marks
from app_protos.process.memory_files import memory_file
from app_supervisor.config.settings import AppSettings
from app_supervisor.processes import StartError
from app_supervisor.processes.children.child import Child
from app_supervisor.processes.children.children import BARE_PYTHON, Children
from app_supervisor.processes.code import Code
from app_supervisor.processes.environment import exec_request
from app_supervisor.processes.programs.program import OnLine, Program


async def run_program(
    tasks: TaskGroup,
    children: Children,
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
        children.folder.restore()
        request = exec_request(settings, words, code, children.inherited)
        program = Program(children, settings.user, code, logged, on_line)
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
            helper = [*BARE_PYTHON, str(children.runtime / "app_protos/process/program_exec.py")]
            return await child.spawn([*helper, *map(str, fds)], pass_fds=fds, env=children.helper_env)

    tasks.start_soon(children.clear_up, child)
    try:
        await children.start(child, spawn)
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


async def _wait_for_exec(child: Child) -> str:
    """Return why the program could not be run, or "" once it runs."""
    with child.channel.dup() as channel:  # the child's own is closed once it is gone
        await anyio.wait_readable(channel.fileno())
        return channel.recv(4096).decode(errors="replace")
