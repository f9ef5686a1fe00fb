"""Run one of an app's `before_deploy` commands."""

import logging
import shlex
import time
from collections.abc import Callable, Sequence
from functools import partial

from app_protos.admin_pb2 import LogLine
from app_protos.errors import printable, shorten
from app_supervisor.config.settings import AppSettings
from app_supervisor.processes import StartError, describe_exit
from app_supervisor.processes.code import Code
from app_supervisor.processes.programs.program import RunProgram
from app_supervisor.text.masking import mask

log = logging.getLogger("app_supervisor")

_LINES_QUOTED = 10


async def run_before_deploy(
    run_program: RunProgram,
    name: str,
    settings: AppSettings,
    words: Sequence[str],
    code: Code,
    on_line: Callable[[LogLine], None],
) -> str:
    """Run the command in the release that `code` locates. Returns why it failed, or "".

    Its output goes to the log and to `on_line`. Cancelling this kills it and all that it started.
    """

    def show(level: str, message: str) -> None:
        on_line(LogLine(time=time.time(), level=level, app=name, message=message))

    command = shorten(mask(printable(shlex.join(words))), 300)
    log.info("before_deploy: %s", command, extra={"app": name})
    show("INFO", f"before_deploy: {command}")
    try:
        program = await run_program(name, settings, words, code, on_line=partial(show, ""))
    except StartError as error:
        return f"before_deploy: `{command}` could not be run: {mask(str(error))}"
    if exit_code := await program.finish():
        output = list(program.last_lines)[-_LINES_QUOTED:]
        return "\n".join([f"before_deploy: `{command}` {describe_exit(exit_code)}", *output])
    return ""
