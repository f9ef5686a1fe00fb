"""The values that only commands and jobs have: a program's words, a signal and a schedule."""

import signal
from datetime import datetime
from typing import Annotated
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, BeforeValidator, WithJsonSchema

_NAMED_SCHEDULES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def words(value: object) -> tuple[str, ...]:
    """Check a command. Its program is looked for only when it starts, in the release that it belongs to."""
    if not isinstance(value, list) or not value or value[0] == "":
        raise ValueError('no shell reads it, so give a list of words, as in ["python", "manage.py", "check"]')
    if not all(type(word) is int or (isinstance(word, str) and "\0" not in word) for word in value):
        raise ValueError("write each word as text, in quotes")
    return tuple(map(str, value))


def _commands(value: object) -> object:
    if not isinstance(value, list) or not all(isinstance(command, list) for command in value):
        raise ValueError('should be a list of commands, as in [["python", "manage.py", "migrate"]]')
    return value


def _signal(value: object) -> signal.Signals:
    found = signal.Signals.__members__.get("SIG" + str(value).strip().upper().removeprefix("SIG"))
    if found in (None, signal.SIGSTOP):
        raise ValueError(
            f'{value!r} is not the name of a signal that ends a program, such as "TERM" or "INT"'
        )
    return found


def _schedule(value: str) -> str:
    fields = _NAMED_SCHEDULES.get(value.strip().lower(), value).split()
    hint = 'give minute, hour, day, month and weekday, as in "0 3 * * *"'
    if len(fields) != 5:
        raise ValueError(f"{value!r} does not have cron's five fields: {hint}")
    try:
        next(CronSim(" ".join(fields), datetime(2000, 1, 1)))
    except CronSimError as error:
        raise ValueError(f"{value!r} has a {str(error).lower()}: {hint}") from None
    except StopIteration:
        raise ValueError(f"{value!r} names a time that never comes") from None
    return " ".join(fields)


def _timezone(value: str) -> str:
    try:
        return ZoneInfo(value.strip()).key
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f'{value!r} is not the name of a time zone, such as "Europe/Lisbon"') from None


Words = Annotated[tuple[str, ...], BeforeValidator(words)]
Commands = Annotated[tuple[Words, ...], BeforeValidator(_commands)]
Signal = Annotated[signal.Signals, BeforeValidator(_signal), WithJsonSchema({"type": "string"})]
Schedule = Annotated[str, AfterValidator(_schedule)]
Timezone = Annotated[str, AfterValidator(_timezone)]
