"""The variables that an app's processes get, and where its programs are found."""

import os
import pwd
import sys
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from app_protos.process import program_exec
from app_supervisor.config.settings import AppSettings
from app_supervisor.processes.code import Code

_OURS = ("SUPERVISOR_TOKEN", "SUPERVISOR_ADMIN_TOKEN", "NOTIFY_SOCKET", "WATCHDOG_*", "CREDENTIALS_DIRECTORY")
_OUR_INTERPRETER = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")
_ALWAYS = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_*", "TZ", "TMPDIR")


def passed_on(
    inherited: Mapping[str, str], python: str | None, pass_env: tuple[str, ...] | None, user: str | None
) -> dict[str, str]:
    """Return what an app with these settings takes of the supervisor's own variables."""
    hidden = _OURS + _OUR_INTERPRETER if python else _OURS
    passed = ("*",) if pass_env is None else _ALWAYS + pass_env
    env = {
        name: value for name, value in inherited.items() if _among(name, passed) and not _among(name, hidden)
    }
    if user:
        env.update(HOME=pwd.getpwnam(user).pw_dir, USER=user, LOGNAME=user)
    return env


def exec_request(
    settings: AppSettings, words: Sequence[str], code: Code, inherited: Mapping[str, str]
) -> dict[str, Any]:
    """Return the arguments with which `program_exec.become` runs `words` in an app's environment."""
    env = passed_on(inherited, settings.python, settings.pass_env, settings.user) | settings.env
    python = code.location.resolve(settings.python) if settings.python else sys.executable
    env["PATH"] = os.path.dirname(python) + os.pathsep + (env.get("PATH") or os.defpath)
    env["PWD"] = code.directory
    return {
        "words": [code.location.resolve(words[0]), *words[1:]],
        "directory": code.directory,
        "env": env,
        "user": settings.user,
        "nice": settings.nice,
        "cpus": settings.cpus,
    }


def why_not_runnable(settings: AppSettings, words: Sequence[str], inherited: Mapping[str, str]) -> str:
    """Say why the program is missing or not executable, or return "". Nothing is run."""
    request = exec_request(settings, words, Code(settings.directory), inherited)
    try:
        program_exec.find(request["words"][0], request["directory"], request["env"]["PATH"])
    except program_exec.CannotRunError as error:
        return str(error)
    return ""


def _among(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
