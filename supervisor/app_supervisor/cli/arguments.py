"""The command line's grammar."""

import argparse
import re
from typing import Any

from app_supervisor.config.quantities import parse_seconds


def parse(words: list[str]) -> argparse.Namespace:
    # argparse would drop a second "--", which belongs to the program that `run` runs.
    end = words.index("--") if words[:1] == ["run"] and "--" in words else len(words)
    arguments = _parser().parse_args(words[:end])
    arguments.words = [*getattr(arguments, "words", ()), *words[end + 1 :]]
    return arguments


def _parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(prog="supervisor", description="Run many Python apps on one host.")
    root.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = root.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, module: str, about: str, app: Any = False) -> argparse.ArgumentParser:
        """Add a command.

        `app` is None if APP is required, "?" if it is optional, and False if there is none.
        """
        own = commands.add_parser(name, help=about, description=f"{about[0].upper()}{about[1:]}.")
        own.set_defaults(run=f"{module}:{name}")
        if app is not False:
            own.add_argument("app", metavar="APP", nargs=app, default="")
        own.add_argument("--apps", metavar="FILE", default="apps.toml", help="default: ./apps.toml")
        own.add_argument("--state-dir", metavar="FOLDER", help="in place of the file's state_dir")
        own.add_argument("--json", action="store_true", help="write JSON")
        if module in ("asking", "changing"):
            remote = own.add_argument_group("another host's supervisor")
            remote.add_argument(
                "--admin", metavar="ADDRESS", action="append", help="host:port, or a socket's path"
            )
            remote.add_argument("--token-file", metavar="FILE", help="default: $SUPERVISOR_ADMIN_TOKEN")
            remote.add_argument("--tls", action="store_true", help="connect with TLS")
            remote.add_argument("--tls-ca", metavar="FILE", help="the authority to trust; implies --tls")
            remote.add_argument("--tls-cert", metavar="FILE", help="a client certificate; implies --tls")
            remote.add_argument("--tls-key", metavar="FILE", help="its key")
        return own

    def flag(own: Any, *names: str, about: str) -> None:
        own.add_argument(*names, action="store_true", help=about)

    flag(
        command("serve", "parenting", "run the apps"), "--watch", about="restart an app when its files change"
    )
    run = command("run", "one_off", "run a program in an app's environment, on this terminal", None)
    run.usage = "%(prog)s APP [--apps FILE] -- PROGRAM [ARGUMENT ...]"
    run.add_argument("words", metavar="PROGRAM", nargs="*", help="with its arguments, after --")
    command("dev", "debugging", "run one app in this process, for a debugger", None)
    flag(
        command("check", "checking", "check the file, and import each app"),
        "--schema",
        about="print the file's JSON Schema",
    )
    flag(
        command("status", "asking", "show each app's state and figures", "?"),
        "--watch",
        about="keep it live",
    )
    call = command("call", "asking", "call a handler, or list them", None)
    call.add_argument("handler", metavar="HANDLER", nargs="?")
    call.add_argument("payload", metavar="JSON", nargs="?", default="", help="- reads standard input")
    call.add_argument("--timeout", metavar="SECONDS", type=float)
    call.add_argument("--key", default="", help="calls with one key never overlap")
    call.add_argument("--metadata", metavar="NAME=VALUE", action="append", default=[])
    force = "kill the old worker rather than drain it"
    restart = command("restart", "changing", "deploy the code on disk, losing no call", None)
    either = restart.add_mutually_exclusive_group()
    flag(either, "--force", about=force)
    either.add_argument(
        "--canary", metavar="PERCENT", type=_percent, help="try it on this share of calls first"
    )
    restart.add_argument(
        "--for", dest="seconds", metavar="DURATION", type=_duration, help="how long to try it; default: 2m"
    )
    command("rollback", "changing", "go back to the release before, losing no call", None)
    flag(command("stop", "changing", "drain an app, and leave it stopped", None), "--force", about=force)
    command("start", "changing", "start a stopped app, or run a job now", None)
    flag(
        command("reload", "changing", "apply the file as it is now"), "--dry-run", about="only show the plan"
    )
    command("upgrade", "changing", "replace the front with the code and settings on disk, losing no call")
    stacks = command("stacks", "asking", "show where a worker's threads and tasks stand", None)
    flag(stacks, "--all", about="show every frame of libraries too")
    incidents = command("incidents", "asking", "show why workers were replaced", "?")
    flag(incidents, "--all", about="show every one in full")
    incidents.add_argument("--id", help="show only this one, in full")
    command("history", "asking", "list deploys, replacements, job runs and past problems", "?")
    logs = command("logs", "asking", "show recent log lines", "?")
    flag(logs, "-f", "--follow", about="and those that come")
    logs.add_argument("--call", metavar="ID", type=_call_id, help="only those of the call with this Call-Id")
    return root


def _percent(text: str) -> float:
    if (
        not re.fullmatch(r"(\d+\.?\d*|\.\d+) ?%?", text.strip())
        or not 0 < (share := float(text.strip(" %"))) < 100
    ):
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage above 0 and below 100, such as 10")
    return share


def _duration(text: str) -> float:
    try:
        if (seconds := parse_seconds(text)) > 0:
            return seconds
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    raise argparse.ArgumentTypeError("should be longer than 0")


def _call_id(text: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{16}", call_id := text.strip().lower()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a call's id, which is 16 hexadecimal digits")
    return call_id


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version  # slow to import

        print(version("app-supervisor"))
        parser.exit()
