"""Read apps.toml, and name every mistake in it at once."""

import difflib
import io
import math
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import Any, TypeVar

from dotenv.parser import parse_stream
from pydantic import ValidationError

from app_supervisor.config import ConfigError
from app_supervisor.config.addresses import HTTPS, overlap
from app_supervisor.config.kinds import ENVIRONMENT, AppKind, kind_of, takes_default, why_not_for
from app_supervisor.config.settings import (
    APP_NAME,
    AppSettings,
    Config,
    ServerSettings,
    Table,
    TemporalSettings,
)

T = TypeVar("T", bound=Table)

_TABLES = ("server", "defaults", "apps", "temporal")
_FILE_LIMIT = 8 << 20
_WORDING = {
    "tuple_type": 'should be a list, as in ["one", "two"]',
    "dict_type": "should be a table, as in { name = value }",
    "int_type": "should be a whole number, without quotes",
    "string_type": "should be text, in quotes",
}
# What gunicorn, uvicorn and supervisord call an app's keys. docs/moving.md has the same tables.
_OUR_NAMES = {
    **dict.fromkeys(("bind", "host", "port", "uds"), "listen"),
    **dict.fromkeys(("chdir", "app_dir"), "directory"),
    **dict.fromkeys(("graceful_timeout", "stopwaitsecs"), "drain_timeout"),
    **dict.fromkeys(("environment", "raw_env"), "env"),
    "wsgi_app": "app",
    "max_requests": "recycle_memory or recycle_after",
    "limit_concurrency": "max_calls",
    "certfile": "tls_cert, under [server]",
    "keyfile": "tls_key, under [server]",
    "numprocs": "workers",
}
_OLDEST_TEMPORAL_SDK = (1, 31)  # earlier ones can deadlock the front when an activity sends heartbeats


def read_text(path: str) -> str:
    try:
        if os.path.getsize(path) > _FILE_LIMIT:
            raise ConfigError(f"{path} is larger than the limit of {_FILE_LIMIT >> 20} MiB")
        with open(path, encoding="utf-8-sig") as file:
            return file.read()
    except OSError as error:
        raise ConfigError(f"can't read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it with that encoding") from None


def load(path: str) -> Config:
    """Read and check apps.toml. Each `env_file` is merged into `env`, so that a reload sees its changes."""
    reader = _Reader(os.path.dirname(os.path.abspath(path)))
    config = reader.read(_parse(path))
    if config is None or reader.problems:
        raise ConfigError("\n".join(f"{path}: {problem}" for problem in dict.fromkeys(reader.problems)))
    return config


def _parse(path: str) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ConfigError(f"{path} nests too deeply") from None
    except ValueError as error:
        where = re.search(r"line (\d+), column (\d+)", str(error))
        # Only the character is shown, since its line may hold a secret.
        found = text.split("\n")[int(where[1]) - 1][int(where[2]) - 1 :][:1] if where else ""
        hint = ""
        if "\0" in text:
            hint = "; save it as UTF-8"
        elif found == "`":
            hint = "; take out the backticks of Markdown"
        elif not found.isascii():
            hint = f"; type plain quotes and spaces in place of {found!r} (U+{ord(found):04X})"
        raise ConfigError(f"{path} is not valid TOML: {error}{hint}") from None


class _Reader:
    def __init__(self, folder: str) -> None:
        self.problems: list[str] = []
        self._folder = folder

    def read(self, file: dict[str, Any]) -> Config | None:
        self.problems += [f"{key}: {_unknown(key, _TABLES)}" for key in file if key not in _TABLES]
        tables = {name: self._table(name, file.get(name, {})) for name in _TABLES}
        server = self._validate(ServerSettings, "server", tables["server"])
        temporal = self._validate(TemporalSettings, "temporal", tables["temporal"])
        if not tables["apps"]:
            self.problems.append('there are no apps; add [apps.NAME] with app = "module:attribute"')
        apps = self._apps(tables["apps"], tables["defaults"])
        self.problems += _conflicts(apps, {"server": server, "temporal": temporal})
        self.problems += _address_conflicts(apps, server) if server else ()
        return Config(server=server, temporal=temporal, apps=apps) if server and temporal else None

    def _table(self, key: str, value: object) -> dict[str, Any]:
        if not isinstance(value, dict):
            self.problems.append(f"{key}: should be a table, under a line that reads [{key}]")
        return value if isinstance(value, dict) else {}

    def _apps(self, tables: dict[str, Any], defaults: dict[str, Any]) -> dict[str, AppSettings]:
        apps: dict[str, AppSettings] = {}
        # Parts come last, since they take settings from the others.
        for name, own in sorted(tables.items(), key=lambda item: _is_part(item[1])):
            key = f"apps.{name}"
            if not re.fullmatch(APP_NAME, name):
                self.problems.append(f"apps.{name!r}: a name takes up to 63 letters, digits, '_' and '-'")
            elif not isinstance(own, dict):
                self._table(key, own)
            elif _is_part(own) and (problem := _why_not_a_part(name, own["part_of"], tables)):
                self.problems.append(f"{key}.part_of: {problem}")
            elif app := self._app(key, own, defaults, apps.get(own["part_of"]) if _is_part(own) else None):
                apps[name] = app
        if "part_of" in defaults:
            self.problems.append("defaults.part_of: belongs under each part's own [apps.NAME]")
        return {name: apps[name] for name in tables if name in apps}

    def _app(
        self, key: str, own: dict[str, Any], defaults: dict[str, Any], whole: AppSettings | None
    ) -> AppSettings | None:
        """`whole` is the app that this one is a part of."""
        kind, known = kind_of(own if "app" in own else defaults | own), AppSettings.model_fields
        misplaced = {name: why for name in own if name in known and (why := why_not_for(kind, name))}
        self.problems += [f"{key}.{name}: {why}" for name, why in misplaced.items()]
        merged = {
            name: value
            for name, value in defaults.items()
            if name not in known or (takes_default(kind, name) and not (whole and name in ENVIRONMENT))
        }
        if whole:
            merged["directory"] = whole.directory  # now, since `static` starts there
        for name, value in own.items():
            is_table = isinstance(value, dict) and isinstance(merged.get(name), dict)
            if name not in misplaced:
                merged[name] = merged[name] | value if is_table else value
        if kind is AppKind.APP and "app" not in merged:
            self.problems.append(f'{key}.app: is required, as in app = "module:attribute", or else `command`')
        if not (app := self._validate(AppSettings, key, merged, inherited=defaults.keys() - own.keys())):
            return None
        settled = {name: getattr(whole, name) for name in ENVIRONMENT if whole and name not in own}
        try:
            from_file = _read_env(app.env_file) if app.env_file else {}
            settled["env"] = (whole.env if whole else {}) | from_file | app.env
        except ConfigError as error:
            self.problems.append(f"{key}.env_file: {error}")
        if kind is AppKind.JOB and "timeout" not in own:
            settled["timeout"] = math.inf
        if kind is AppKind.COMMAND and app.workers[0] != app.workers[1]:
            if "workers" in own:
                self.problems.append(f"{key}.workers: a command has no calls to follow, so give one number")
            settled["workers"] = (app.workers[0], app.workers[0])
        return app.model_copy(update=settled)

    def _validate(self, model: type[T], key: str, table: dict[str, Any], inherited: Any = ()) -> T | None:
        try:
            return model.model_validate(table, context=self._folder)
        except ValidationError as error:
            for problem in error.errors():
                name = str(problem["loc"][0])
                message = _WORDING.get(problem["type"]) or re.sub(
                    "^(Value error,|Input) ", "", problem["msg"]
                )
                if problem["type"] == "extra_forbidden":
                    message = _unknown(name, tuple(model.model_fields))
                    if model is AppSettings and (ours := _OUR_NAMES.get(name.replace("-", "_"))):
                        message = f"unknown key; use {ours}"
                elif name == "preload" and problem["input"] is True:
                    message = "is a list of libraries; for gunicorn's --preload, set preload_app = true"
                steps = ["defaults" if name in inherited else key, *map(str, problem["loc"])]
                self.problems.append(f"{'.'.join(steps)}: {message}")
            return None


def _is_part(table: object) -> bool:
    return isinstance(table, dict) and isinstance(table.get("part_of"), str)


def _why_not_a_part(name: str, whole: str, tables: dict[str, Any]) -> str:
    if whole == name:
        return "an app can't be a part of itself"
    if whole not in tables:
        return f"there is no app {whole!r}" + _suggestion(whole, tuple(tables.keys() - {name}))
    if _is_part(tables[whole]):
        return f"{whole} is itself a part of {tables[whole]['part_of']}; name an app that is not a part"
    return ""


def _unknown(key: str, known: tuple[str, ...]) -> str:
    if key == "grpc_engine":
        return "is gone, since one engine now does all that the two did; remove this line"
    for model, place in ((AppSettings, "[apps.NAME] or [defaults]"), (ServerSettings, "[server]")):
        if key in model.model_fields and key != "app":
            return f"belongs under {place}"
    return "unknown key" + _suggestion(key, known)


def _suggestion(word: str, known: tuple[str, ...]) -> str:
    close = difflib.get_close_matches(word.lower(), known, 1)
    return f"; did you mean {close[0]}?" if close else ""


def _read_env(path: str) -> dict[str, str]:
    env = {}
    for line in parse_stream(io.StringIO(read_text(path))):
        if line.error or (line.key and line.value is None) or "\0" in line.original.string:
            blank = len(line.original.string) - len(line.original.string.lstrip("\n"))
            raise ConfigError(f"line {line.original.line + blank} of {path} is not NAME=value")
        if line.key and line.value is not None:
            env[line.key] = line.value
    return env


def _address_conflicts(apps: dict[str, AppSettings], server: ServerSettings) -> Iterator[str]:
    taken: dict[str, list[tuple[str, str]]] = {}  # each address and its owner, by port or path
    for key, address in server.listeners().items():
        taken.setdefault(address.rpartition(":")[2], []).append((address, f"server.{key}"))
    for name, app in apps.items():
        for address in app.listen:
            if address.startswith(HTTPS) and not server.tls_cert:
                yield f"apps.{name}.listen: {address} needs tls_cert and tls_key, under [server]"
            rivals = taken.setdefault(address.rpartition(":")[2], [])
            for other, owner in rivals:
                if overlap(address, other):
                    yield f"apps.{name}.listen: {address} is in use by {owner}, at {other}; move one of them"
                    break
            rivals.append((address, f"apps.{name}"))


def _conflicts(
    apps: dict[str, AppSettings], with_tls: Mapping[str, ServerSettings | TemporalSettings | None]
) -> Iterator[str]:
    owners: dict[tuple[str, str], str] = {}
    for name, app in apps.items():
        for key, claims in (("hosts", app.hosts), ("task_queue", [app.task_queue] if app.task_queue else [])):
            for claim in claims:
                if (owner := owners.setdefault((key, claim), name)) != name:
                    yield f"apps.{name}.{key}: {claim} already belongs to {owner}"
        if app.exclusive and app.workers[1] > 1:
            yield f"apps.{name}: an `exclusive` app runs one worker at a time, so `workers` must be 1"
        if app.task_queue and _temporal_sdk() < _OLDEST_TEMPORAL_SDK:
            yield f"apps.{name}.task_queue: needs temporalio 1.31 or later: pip install '.[temporal]'"
    for key, table in with_tls.items():
        if table and bool(table.tls_cert) != bool(table.tls_key):
            yield f"{key}: tls_cert and tls_key go together"
        if isinstance(table, ServerSettings) and table.tls_client_ca and not table.tls_cert:
            yield f"{key}.tls_client_ca: needs tls_cert and tls_key"


def _temporal_sdk() -> tuple[int, ...]:
    try:
        return tuple(map(int, metadata.version("temporalio").split(".")[:2]))
    except metadata.PackageNotFoundError:
        return ()
