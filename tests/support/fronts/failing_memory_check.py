"""The `supervisor` command, with a memory check that raises while the file `fault` exists."""

import os
from pathlib import Path

from app_supervisor.cli import main
from app_supervisor.keeping import periodic

real = periodic.check_memory


async def check_memory(*arguments):
    if Path(os.environ["SCRATCH"], "fault").exists():
        raise RuntimeError("planted")
    await real(*arguments)


periodic.check_memory = check_memory
main()
