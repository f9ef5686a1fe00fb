"""The commands that ask a running supervisor, and change nothing in it."""

import json
import os
import re
import sys
import time
from argparse import Namespace
from base64 import b64encode
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from app_protos.admin_pb2 import ListAppsResponse
from app_protos.gateway_pb2 import JSON
from app_supervisor.cli import CommandError
from app_supervisor.cli.admin_client import AdminClient, connect, connect_to_all
from app_supervisor.cli.output import offers, records
from app_supervisor.cli.output.status import fleet_status
from app_supervisor.cli.terminal import Progress, print_json, show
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
            print_json(
                each[fleet[0].address]
                if len(fleet) == 1
                else {"hosts": [{"admin": at, **one} for at, one in each.items()]}
            )
        else:
            clear = "\x1b[H\x1b[2J" if arguments.watch and sys.stdout.isatty() else ""
            print(clear + fleet_status(answers), flush=True)
        if not arguments.watch:
            return 1 if failures else 0
        time.sleep(1)


def stacks(arguments: Namespace) -> None:
    found = list(connect(arguments).stream("ListStacks", app=arguments.app))
    text = "\n\n".join(records.stacks(one, arguments.all) for one in found)
    show(arguments, plain(found[0]) | {"workers": plain(found)}, text)


def incidents(arguments: Namespace) -> None:
    found = list(connect(arguments).stream("ListIncidents", app=arguments.app))
    if arguments.id and not (found := [one for one in found if one.id == arguments.id.strip()]):
        raise CommandError(f"there is no incident {arguments.id!r}; only the last `max_incidents` are kept")
    show(arguments, plain(found), records.incidents(found, arguments.all or bool(arguments.id)))


def history(arguments: Namespace) -> None:
    found = {
        one.address: list(one.stream("ListHistory", app=arguments.app)) for one in connect_to_all(arguments)
    }
    if len(found) == 1:
        (events,) = found.values()
        show(arguments, plain(events), records.history(events))
        return
    hosts = [{"admin": at, "events": plain(events)} for at, events in found.items()]
    text = "\n\n".join(f"== {at}\n{records.history(events)}" for at, events in found.items())
    show(arguments, {"hosts": hosts}, text)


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
        show(arguments, offers.handlers_as_json(manifest), offers.handlers(arguments.app, manifest))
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
    with Progress(f"waiting for {arguments.app}") as progress:
        for reply in replies:
            progress.end()
            if reply.encoding == JSON:
                sys.stdout.buffer.write(reply.payload + b"\n")
            elif arguments.json or sys.stdout.isatty():
                sys.stdout.buffer.write(b'"%b"\n' % b64encode(reply.payload))
            else:
                sys.stdout.buffer.write(reply.payload)
            sys.stdout.buffer.flush()
