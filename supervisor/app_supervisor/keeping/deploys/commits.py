"""Which git commit a release is."""

import contextlib
import os
import re
from pathlib import Path

import anyio

from app_supervisor.config.settings import AppSettings
from app_supervisor.processes import StartError
from app_supervisor.processes.code import Code
from app_supervisor.processes.programs.program import RunProgram

_PATIENCE_SECONDS = 3
# git distrusts a repository that another user owns. This one holds the code that the app's user runs anyway.
_COMMAND = ("git", "-c", "safe.directory=*", "rev-parse", "--verify", "--quiet", "HEAD")


async def git_commit(run_program: RunProgram, name: str, settings: AppSettings, code: Code) -> str:
    """Return the commit checked out in the release's directory, or "" if git can't say so promptly."""
    directory = Path(code.directory)
    if not any(os.path.lexists(folder / ".git") for folder in (directory, *directory.parents)):
        return ""
    with anyio.move_on_after(_PATIENCE_SECONDS), contextlib.suppress(StartError):
        git = await run_program(name, settings, _COMMAND, code, logged=False)
        await git.finish()
        return next((line for line in git.last_lines if re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", line)), "")
    return ""
