"""The commands that are clients of a running supervisor."""

import contextlib
import json
import os
import re
import sys
import threading
import time
from argparse import Namespace
from base64 import b64encode
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from app_protos.admin_pb2 import ListAppsResponse
from app_protos.gateway_pb2 import JSON
from app_supervisor.cli import CommandError, output
from app_supervisor.cli.admin_client import AdminClient, connect, connect_to_all
from app_supervisor.reporting.plain import plain
from app_supervisor.reporting.text import escape, format_line
from app_supervisor.text.units import timestamp


def status(arguments: Namespace) -> int:
    fleet = connect_to_all(arguments)

    def ask(client: AdminClient) -> ListAppsResponse | CommandError:
        try:
            found: ListAppsResponse = client.ask("ListApps", app=arguments.app)
        except CommandError as error:
            return error
        apps = [app for app in found.apps if arguments.app in ("", app.name)]
        if not apps:
            return CommandError(f"there is no app {arguments.app!r}", reason="unknown_app")
        return ListAppsResponse(listeners=found.listeners, front_pid=found.front_pid, apps=apps)

    while True:
        with ThreadPoolExecutor(32) as threads:
            answers = dict(zip([client.address for client in fleet], threads.map(ask, fleet), strict=True))
        failures = [answer for answer in answers.values() if isinstance(answer, CommandError)]
        if failures and len(fleet) == 1 and not arguments.watch:
            raise failures[0]
        if arguments.json:
            each = {
                at: {"error": str(one)} if isinstance(one, CommandError) else plain(one)
                for at, one in answers.items()
            }
            _print_json(
                each[fleet[0].address]
                if len(fleet) == 1
                else {"hosts": [{"admin": at, **one} for at, one in each.items()]}
            )
        else:
            clear = "\x1b[H\x1b[2J" if arguments.watch and sys.stdout.isatty() else ""
            print(clear + output.fleet_status(answers), flush=True)
        if not arguments.watch:
            return 1 if failures else 0
        time.sleep(1)


def restart(arguments: Namespace) -> None:
    """Restart the app on one host at a time, and stop at the first host that fails."""
    fleet, done = connect_to_all(arguments), list[dict[str, Any]]()
    if len(fleet) == 1:
        _act(fleet[0], "RestartApp", "restarting", arguments)
        return
    for client in fleet:
        try:
            with _progress(f"restarting {arguments.app} on {client.address}"):
                app = client.ask("RestartApp", app=arguments.app, force=arguments.force)
        except CommandError as error:
            message = (
                f"{client.address}: {error}\nstopped there: {len(done)} of {len(fleet)} hosts were restarted"
            )
            raise CommandError(message, 1, **error.fields, admin=client.address, restarted=done) from None
        done.append({"admin": client.address, **plain(app)})
        if not arguments.json:
            print(f"{client.address}: {output.outcome(app)}", flush=True)
    if arguments.json:
        _print_json({"hosts": done})


def stop(arguments: Namespace) -> None:
    _act(connect(arguments), "StopApp", "stopping", arguments)


def start(arguments: Namespace) -> None:
    _act(connect(arguments), "StartApp", "starting", arguments)


def _act(client: AdminClient, rpc: str, doing: str, arguments: Namespace) -> None:
    with _progress(f"{doing} {arguments.app}", client, arguments.app):
        app = client.ask(rpc, app=arguments.app, force=getattr(arguments, "force", False))
    _show(arguments, plain(app), output.outcome(app))


def reload(arguments: Namespace) -> int:
    with _progress("reloading"):
        plan = connect(arguments).ask("Reload", dry_run=arguments.dry_run)
    _show(arguments, plain(plan), output.plan(plan, arguments.dry_run))
    return 1 if plan.failed else 0


def upgrade(arguments: Namespace) -> None:
    with _progress("upgrading"):
        try:
            front = connect(arguments).ask("Upgrade")
        except CommandError as error:
            if error.fields.get("reason") != "connection_failed":
                raise
            pid = connect(arguments).ask("ListApps").front_pid  # which fails too, if nothing is running
            message = f"the old front was lost during the upgrade; front {pid} serves, and the log says more"
            raise CommandError(message, 1, **error.fields) from None
    _show(arguments, plain(front), f"version {front.version} has taken over, as front {front.pid}")


def stacks(arguments: Namespace) -> None:
    found = list(connect(arguments).stream("ListStacks", app=arguments.app))
    _show(arguments, plain(found[0]) | {"workers": plain(found)}, "\n\n".join(map(output.stacks, found)))


def incidents(arguments: Namespace) -> None:
    found = list(connect(arguments).stream("ListIncidents", app=arguments.app))
    _show(arguments, plain(found), output.incidents(found, arguments.all))


def logs(arguments: Namespace) -> None:
    for batch in _read_logs(arguments):
        if arguments.call and not batch.lines and not arguments.follow:
            raise CommandError(
                f"no line of call {arguments.call} is in memory. Only recent lines are, and a call that "
                'succeeds has none unless it prints, or access_log is "all"',
                reason="unknown_call",
            )
        for line in batch.lines:
            print(
                json.dumps(plain(line) | {"time": timestamp(line.time)})
                if arguments.json
                else escape(format_line(line))
            )
        sys.stdout.flush()


def _read_logs(arguments: Namespace) -> Iterator[Any]:
    """Yield batches of log lines. With --follow, reconnect when a new front replaces the old one."""
    wanted = {"app": arguments.app, "follow": arguments.follow, "call_id": arguments.call}
    while True:
        batch = None
        try:
            for batch in connect(arguments).stream("ReadLogs", None, **wanted):
                yield batch
            return
        except CommandError:
            if batch is None or not arguments.follow:
                raise


def call(arguments: Namespace) -> None:
    client = connect(arguments)
    if not arguments.handler:
        manifest = client.ask("DescribeApp", app=arguments.app)
        _show(arguments, output.handlers_as_json(manifest), output.handlers(arguments.app, manifest))
        return
    metadata = [("call-timeout", str(arguments.timeout))] if arguments.timeout is not None else []
    for pair in arguments.metadata:
        if not (match := re.fullmatch(r"([\w.-]+)(?<!-bin)=([ -~]*)", pair, re.ASCII)):
            raise CommandError("--metadata takes NAME=VALUE, in printable ASCII", 2)
        metadata.append((match[1].lower(), match[2]))
    payload = sys.stdin.buffer.read() if arguments.payload == "-" else os.fsencode(arguments.payload)
    replies = client.stream(
        "CallApp", metadata, app=arguments.app, handler=arguments.handler, payload=payload, key=arguments.key
    )
    with _progress(f"waiting for {arguments.app}") as answered:
        for reply in replies:
            answered()
            if reply.encoding == JSON:
                sys.stdout.buffer.write(reply.payload + b"\n")
            elif arguments.json or sys.stdout.isatty():
                sys.stdout.buffer.write(b'"%b"\n' % b64encode(reply.payload))
            else:
                sys.stdout.buffer.write(reply.payload)
            sys.stdout.buffer.flush()


def _show(arguments: Namespace, value: Any, text: str) -> None:
    if arguments.json:
        _print_json(value)
    else:
        print(escape(text))


def _print_json(value: Any) -> None:
    print(json.dumps(value, indent=2 if sys.stdout.isatty() else None), flush=True)


@contextlib.contextmanager
def _progress(doing: str, client: AdminClient | None = None, app: str = "") -> Iterator[Any]:
    """Show progress on standard error once the wait is noticeable. Yields a function that ends it early."""
    done, began, live = threading.Event(), time.monotonic(), sys.stderr.isatty()

    def tell() -> None:
        pause = 1
        while not done.wait(pause):
            detail = ""
            with contextlib.suppress(CommandError):
                found = (
                    [one for one in client.ask("ListApps", app=app).apps if one.name == app] if client else []
                )
                detail = "".join(f": {output.waiting_for(one)}" for one in found)
            line = f"{doing}, {time.monotonic() - began:.0f} s{detail}"
            print(f"\r\x1b[K{line}" if live else f"{line}\n", end="", file=sys.stderr, flush=True)
            pause = 1 if live else 5
        if live:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def end() -> None:
        done.set()
        teller.join(1)

    teller = threading.Thread(target=tell, daemon=True)
    teller.start()
    try:
        yield end
    finally:
        end()
