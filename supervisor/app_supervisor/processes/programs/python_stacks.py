"""Read the stacks of a program's Python processes from outside, with py-spy."""

import json
import os
import shutil
import signal
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

import anyio
from anyio import to_thread

from app_protos.process.memory_files import memory_file
from app_protos.report_pb2 import StackFrame

Threads = list[tuple[str, list[StackFrame]]]  # each thread's name, and its frames from the outermost

_TRIES = 5  # the process is not paused, so a read can meet a stack as it changes
_OUTPUT_LIMIT = 8 << 20
_NOT_INSTALLED = "py-spy is not installed beside the supervisor; run: pip install py-spy"
_NO_RIGHTS = (
    "py-spy lacks the right to read other processes; "
    "run the supervisor as root with CAP_SYS_PTRACE, or set kernel.yama.ptrace_scope to 0"
)


class NoStacksError(Exception):
    """Why a process's stacks can't be had, in words for the operator."""


async def read(pid: int) -> Threads:
    """Return a process's threads, or none if it runs no Python. Raises NoStacksError."""
    try:
        if not await to_thread.run_sync(_runs_python, pid, abandon_on_cancel=True):
            return []
        for _ in range(_TRIES):
            code, output = await _dump(pid)
            if not code:
                return [_parse(thread) for thread in json.loads(output)]
            if "Permission Denied" in output or "Operation not permitted" in output:
                raise NoStacksError(_NO_RIGHTS)
    except PermissionError:
        raise NoStacksError(_NO_RIGHTS) from None
    except (OSError, ValueError, LookupError) as error:
        output = str(error)
    first_line = output.strip().partition("\n")[0]
    raise NoStacksError(f"py-spy failed: {first_line:.200}")


def _runs_python(pid: int) -> bool:
    """Whether it has an interpreter mapped, as its program or as a library."""
    try:
        os.readlink(f"/proc/{pid}/exe")  # this tests our rights, whose lack py-spy would take for an exit
        lines = Path(f"/proc/{pid}/maps").read_bytes().splitlines()
    except (FileNotFoundError, ProcessLookupError):
        return False
    return any(b"python" in line.rpartition(b"/")[2] for line in lines)


async def _dump(pid: int) -> tuple[int, str]:
    from app_supervisor.processes.children.reaper import exit_code  # Linux only, unlike `supervisor dev`

    # Never the app's own py-spy, since this runs with the supervisor's rights.
    program = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")
    if not program:
        raise NoStacksError(_NOT_INSTALLED)
    with open(memory_file("py-spy"), "rb") as output:
        process = subprocess.Popen(
            [program, "dump", "--json", "--nonblocking", "--pid", str(pid)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={},
        )
        try:
            code = await exit_code(process)
        except anyio.get_cancelled_exc_class():
            if process.returncode is None:
                os.kill(process.pid, signal.SIGKILL)  # Popen's own `kill` could take the exit from the reaper
            raise
        return code, os.pread(output.fileno(), _OUTPUT_LIMIT, 0).decode(errors="replace")


def _parse(thread: dict[str, Any]) -> tuple[str, list[StackFrame]]:
    frames = [
        StackFrame(file=frame["filename"], line=max(0, frame["line"]), function=frame["name"])
        for frame in reversed(thread["frames"])
    ]
    return thread["thread_name"] or "thread", frames
