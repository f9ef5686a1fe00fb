"""`supervisor run`: become a program in an app's environment. It needs no running supervisor."""

import argparse
import os

from app_protos.process import program_exec
from app_supervisor.cli import INHERITED, CommandError
from app_supervisor.config import loading
from app_supervisor.processes.code import Code
from app_supervisor.processes.environment import exec_request

_OF_THE_TERMINAL = ("TERM", "COLORTERM", "COLUMNS", "LINES")  # these pass whatever `pass_env` says


def run(arguments: argparse.Namespace) -> None:
    apps = loading.load(arguments.apps).apps
    if (settings := apps.get(arguments.app)) is None:
        raise CommandError(f"there is no app {arguments.app!r}; {arguments.apps} has {', '.join(apps)}", 2)
    if not (words := arguments.words):
        raise CommandError(
            f"name a program, as in: supervisor run {arguments.app} -- python manage.py shell", 2
        )
    request = exec_request(settings, words, Code(settings.directory), INHERITED)
    terminal = {name: os.environ[name] for name in _OF_THE_TERMINAL if name in os.environ}
    request["env"] = terminal | request["env"]
    try:
        program_exec.become(**request)
    except program_exec.CannotRunError as error:
        raise CommandError(str(error), error.exit_code) from None
