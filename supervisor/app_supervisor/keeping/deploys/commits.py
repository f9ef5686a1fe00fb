"""Which git commit a release is."""

import asyncio
import contextlib
import os
import re
from pathlib import Path

import anyio

from app_supervisor.config.settings import AppSettings
from app_supervisor.processes import StartError
from app_supervisor.processes.code import Code
from app_supervisor.processes.programs.program import RunProgram

_PATIENCE_SECONDS = 5
_COMMIT = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
# git distrusts a repository that another user owns. This one holds the code that the app's user runs anyway.
_COMMAND = ("git", "-c", "safe.directory=*", "rev-parse", "--verify", "--quiet", "HEAD")

# The runs of git under way, by repository and user. Hundreds of apps in one checkout start together.
_asking: dict[tuple[Path, str | None], asyncio.Future[str]] = {}


async def git_commit(run_program: RunProgram, name: str, settings: AppSettings, code: Code) -> str:
    """Return the commit checked out in the release's directory, or "" if git can't say so promptly."""
    folders = (Path(code.directory), *Path(code.directory).parents)
    if (repository := next((one for one in folders if os.path.lexists(one / ".git")), None)) is None:
        return ""
    if answer := _asking.get(key := (repository, settings.user)):
        return await asyncio.shield(answer)
    _asking[key], commit = asyncio.get_running_loop().create_future(), ""
    try:
        with anyio.move_on_after(_PATIENCE_SECONDS), contextlib.suppress(StartError):
            git = await run_program(name, settings, _COMMAND, code, logged=False)
            await git.finish()
            commit = next(filter(_COMMIT.fullmatch, git.last_lines), "")
    finally:
        _asking.pop(key).set_result(commit)
    return commit
