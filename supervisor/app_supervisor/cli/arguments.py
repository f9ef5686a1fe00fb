"""The command line's grammar."""

import argparse
import re
from typing import Any


def parser() -> argparse.ArgumentParser:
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
        if module == "commands":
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

    def flag(own: argparse.ArgumentParser, *names: str, about: str) -> None:
        own.add_argument(*names, action="store_true", help=about)

    flag(
        command("serve", "parenting", "run the apps"), "--watch", about="restart an app when its files change"
    )
    command("dev", "debugging", "run one app in this process, for a debugger", None)
    flag(
        command("check", "checking", "check the file, and import each app"),
        "--schema",
        about="print the file's JSON Schema",
    )
    flag(
        command("status", "commands", "show each app's state and figures", "?"),
        "--watch",
        about="keep it live",
    )
    call = command("call", "commands", "call a handler, or list them", None)
    call.add_argument("handler", metavar="HANDLER", nargs="?")
    call.add_argument("payload", metavar="JSON", nargs="?", default="", help="- reads standard input")
    call.add_argument("--timeout", metavar="SECONDS", type=float)
    call.add_argument("--key", default="", help="calls with one key never overlap")
    call.add_argument("--metadata", metavar="NAME=VALUE", action="append", default=[])
    force = "kill the old worker rather than drain it"
    flag(
        command("restart", "commands", "replace an app's worker, losing no call", None),
        "--force",
        about=force,
    )
    flag(command("stop", "commands", "drain an app, and leave it stopped", None), "--force", about=force)
    command("start", "commands", "start a stopped app", None)
    flag(
        command("reload", "commands", "apply the file as it is now"), "--dry-run", about="only show the plan"
    )
    command("upgrade", "commands", "replace the front with the code and settings on disk, losing no call")
    command("stacks", "commands", "show where a worker's threads and tasks stand", None)
    flag(
        command("incidents", "commands", "show why workers were replaced", "?"),
        "--all",
        about="show every one in full",
    )
    logs = command("logs", "commands", "show recent log lines", "?")
    flag(logs, "-f", "--follow", about="and those that come")
    logs.add_argument("--call", metavar="ID", type=_call_id, help="only those of the call with this Call-Id")
    return root


def _call_id(text: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{16}", call_id := text.strip().lower()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a call's id, which is 16 hexadecimal digits")
    return call_id


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version  # slow to import

        print(version("app-supervisor"))
        parser.exit()
