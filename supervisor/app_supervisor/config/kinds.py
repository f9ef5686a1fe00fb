"""The three kinds of app, and which keys make sense for each."""

from collections.abc import Container
from enum import StrEnum, auto


class AppKind(StrEnum):
    APP = auto()  # a Python app that takes calls
    COMMAND = auto()  # a program that is kept running
    JOB = auto()  # a program that runs on a schedule


ENVIRONMENT = ("directory", "python", "env", "env_file", "pass_env", "user")  # what a part takes from its app

_FOR_PROGRAMS = {
    *ENVIRONMENT,
    "part_of",
    "nice",
    "cpus",
    "max_memory",
    "drain_timeout",
    "command",
    "stop_signal",
}
_FOR_COMMANDS = _FOR_PROGRAMS | {
    "before_deploy",
    "exclusive",
    "health",
    "health_interval",
    "max_backoff",
    "progress_timeout",
    "recycle_after",
    "recycle_memory",
    "required",
    "start_timeout",
    "workers",
}
_FOR_JOBS = _FOR_PROGRAMS | {"schedule", "timezone", "timeout"}
_NOT_FOR_APPS = {"command", "stop_signal", "progress_timeout", "schedule", "timezone"}
# In [defaults], these are about calls. A program takes them only from its own table.
_ABOUT_CALLS = {"timeout", "health"}


def kind_of(keys: Container[str]) -> AppKind:
    if "command" not in keys:
        return AppKind.APP
    return AppKind.JOB if "schedule" in keys else AppKind.COMMAND


def why_not_for(kind: AppKind, key: str) -> str:
    """Say why a known key makes no sense for this kind, or return ""."""
    if kind is AppKind.APP:
        return "is for a `command`, and this app has none" if key in _NOT_FOR_APPS else ""
    if key in (_FOR_JOBS if kind is AppKind.JOB else _FOR_COMMANDS):
        return ""
    if key == "app":
        return "give `app` or `command`, not both"
    if key in _FOR_JOBS:
        return "is for a job, and this command has no `schedule`"
    if key in _FOR_COMMANDS:
        return "makes no sense for a job, which runs once for each time in its `schedule`"
    return f"is for a Python app that takes calls, and makes no sense for a {kind}"


def takes_default(kind: AppKind, key: str) -> bool:
    return not why_not_for(kind, key) and (kind is AppKind.APP or key not in _ABOUT_CALLS)
