"""The kinds of value that apps.toml holds, as people write them."""

import os
import pwd
import re
import shutil
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, ValidationInfo, WithJsonSchema

from app_protos.formats import app_target
from app_supervisor.config.addresses import HTTPS, UNIX, split_address
from app_supervisor.config.programs import words
from app_supervisor.config.quantities import parse_bytes, parse_seconds, parse_seconds_or_off

_MOST_WORKERS = 256
_NUMBER_OR_TEXT = WithJsonSchema({"type": ["number", "string"]})


def _address(value: str) -> str:
    split_address(value.strip())
    return value.strip()


def _listener(value: str, info: ValidationInfo) -> str:
    if not (value := value.strip()).startswith(UNIX):
        return _address(value)
    path = value.removeprefix(UNIX).removeprefix("//")
    if not path.isprintable() or path.startswith("@"):
        raise ValueError(f'{value!r} is not a socket file\'s path, such as "unix:/run/shop/shop.sock"')
    return UNIX + _path(path, info)


def _app_listener(value: str, info: ValidationInfo) -> str:
    scheme, rest = re.findall(r"^(https?://|tcp://)?(.*)", value.strip(), re.DOTALL)[0]
    if rest.startswith(UNIX) and not scheme:
        return _listener(rest, info)
    place = re.sub("^:", "0.0.0.0:", rest.removesuffix("/"))  # gunicorn's ":8000"
    try:
        split_address(place)
    except ValueError:
        examples = '"127.0.0.1:8000", "[::]:8000", "https://0.0.0.0:443" or "unix:shop.sock"'
        raise ValueError(f"{value!r} is not an address, such as {examples}") from None
    return HTTPS + place if scheme == HTTPS else place


def _one_or_more(value: object) -> object:
    if not isinstance(value, str | list):
        raise ValueError('should be an address, as in "127.0.0.1:8000", or a list of them')
    if isinstance(value, list) and len(set(map(str, value))) < len(value):
        raise ValueError("an address is listed twice")
    return [value] if isinstance(value, str) else value


def _url_prefix(value: str) -> str:
    """Return it without its last slash, so that the root is ""."""
    if not re.fullmatch(r"(/(?!\.\.?(/|$))[\w.~!$&'()*+,;=:@-]+)+/?|/", value, re.ASCII):
        raise ValueError(f'{value!r} is not the start of a URL\'s path, such as "/static"')
    return value.removesuffix("/")


def _path(value: str, info: ValidationInfo) -> str:
    """Make a path absolute.

    Symlinks are not resolved: a virtualenv's python and a swapped release need them.
    """
    if not value or "\0" in value:
        raise ValueError("a path can't be empty, or hold a NUL")
    return os.path.normpath(os.path.join(str(info.context), os.path.expanduser(value)))


def _file(value: str) -> str:
    if not os.path.isfile(value):
        raise ValueError(f"there is no file {value}")
    return value


def _folder(value: str) -> str:
    if not os.path.isdir(value):
        raise ValueError(f"there is no folder {value}")
    return value


def _program(value: str, info: ValidationInfo) -> str:
    sought = _path(value, info) if "/" in value else value
    if not (found := shutil.which(sought)):
        raise ValueError(f'there is no program {sought}; name an interpreter, such as ".venv/bin/python"')
    return found


def _command(value: object, info: ValidationInfo) -> list[str]:
    if not (isinstance(value, list) and value and all(isinstance(x, str) and "\0" not in x for x in value)):
        raise ValueError('no shell runs it, so give a program and its arguments, as in ["./notify", "ops"]')
    sought = _path(value[0], info) if "/" in value[0] else value[0]
    if not (found := shutil.which(sought)):
        raise ValueError(f"there is no program {sought}, or it is not executable")
    return [found, *value[1:]]


def _user(value: str) -> str:
    try:
        uid = pwd.getpwnam(value).pw_uid
    except KeyError:
        raise ValueError(f"there is no user {value!r}") from None
    if os.geteuid() not in (0, uid):
        raise ValueError("only a supervisor that runs as root can run an app as another user")
    return value


def _cpus(value: tuple[int, ...]) -> tuple[int, ...]:
    if not value:
        raise ValueError("name at least one CPU, as in [0, 1]")
    # Only Linux reports the usable CPUs, and the setting has no effect elsewhere.
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(value)
    if not usable.issuperset(value):
        raise ValueError(f"the supervisor may use only the CPUs {sorted(usable)}")
    return tuple(sorted(set(value)))


def _target(value: str) -> str:
    app_target.parse(value.strip())
    return value.strip()


def _env_value(value: object) -> str:
    if isinstance(value, int):
        return str(value).lower()
    if not isinstance(value, str) or "\0" in value:  # a float is refused, since 1.10 would become "1.1"
        raise ValueError("write the value as text, in quotes")
    return value


def _workers(value: object) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9})(?:\s*[-\u2013]\s*([0-9]{1,9}))?", str(value).strip())
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]) <= _MOST_WORKERS:
        raise ValueError(f'{value!r} is not a number from 1 to {_MOST_WORKERS}, or a range such as "1-4"')
    return int(match[1]), int(match[2] or match[1])


def _health(value: object, info: ValidationInfo) -> str | tuple[str, ...]:
    text = value.strip() if isinstance(value, str) else ""
    if info.data.get("command") == ():  # a command with a mistake in it is missing from `data`
        if not re.fullmatch(r"/[!-~]*|\w[\w.-]*", text):
            raise ValueError(f'{value!r} is neither a path such as "/healthz" nor a handler\'s name')
        return text
    if isinstance(value, list):
        return words(value)
    if not (re.fullmatch(r"http://[!-~]+", text) and (url := urlsplit(text)).hostname and url.port != 0):
        raise ValueError(
            'give a command, as in ["./check"], or a URL such as "http://127.0.0.1:8000/healthz"'
        )
    return text


def _host(value: str) -> str:
    if not re.fullmatch(r"[\w.-]+", value, re.ASCII):
        raise ValueError(
            f'{value!r} is not a host name; give no scheme, port or wildcard, as in "shop.example.com"'
        )
    return value.lower().rstrip(".")


Delay = Annotated[float, BeforeValidator(parse_seconds), _NUMBER_OR_TEXT]
Duration = Annotated[float, Field(gt=0), BeforeValidator(parse_seconds), _NUMBER_OR_TEXT]
DurationOrOff = Annotated[float | None, BeforeValidator(parse_seconds_or_off), _NUMBER_OR_TEXT]
Size = Annotated[int, Field(gt=0), BeforeValidator(parse_bytes), _NUMBER_OR_TEXT]
Count = Annotated[int, Field(gt=0, le=1_000_000, strict=True)]
Address = Annotated[str, AfterValidator(_address)]
Listener = Annotated[str, AfterValidator(_listener)]
AppListeners = Annotated[
    tuple[Annotated[str, AfterValidator(_app_listener)], ...],
    BeforeValidator(_one_or_more),
    WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}}),
]
UrlPrefix = Annotated[str, AfterValidator(_url_prefix)]
Path = Annotated[str, AfterValidator(_path)]
File = Annotated[Path, AfterValidator(_file)]
Folder = Annotated[Path, AfterValidator(_folder)]
Program = Annotated[str, AfterValidator(_program)]
Command = Annotated[tuple[str, ...], BeforeValidator(_command)]
User = Annotated[str, AfterValidator(_user)]
Cpus = Annotated[tuple[Annotated[int, Field(strict=True)], ...], AfterValidator(_cpus)]
AppTarget = Annotated[str, AfterValidator(_target)]
HostName = Annotated[str, AfterValidator(_host)]
Workers = Annotated[
    tuple[int, int], BeforeValidator(_workers), WithJsonSchema({"type": ["integer", "string"]})
]
Health = Annotated[
    str | tuple[str, ...],
    PlainValidator(_health),
    WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}}),
]
EnvName = Annotated[str, Field(pattern=r"^[^=\x00]+$")]
EnvValue = Annotated[
    str, BeforeValidator(_env_value), WithJsonSchema({"type": ["string", "integer", "boolean"]})
]
