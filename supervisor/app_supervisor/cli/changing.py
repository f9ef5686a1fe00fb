"""The commands that change what a running supervisor runs."""

import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

from app_protos.admin_pb2 import AppStatus, DeployProgress
from app_supervisor.cli import CommandError
from app_supervisor.cli.admin_client import AdminClient, connect, connect_to_all
from app_supervisor.cli.output import deploy_results
from app_supervisor.cli.terminal import Progress, print_json, show
from app_supervisor.reporting.plain import plain
from app_supervisor.reporting.text import escape

_INTERRUPTED = 130  # the exit code after Ctrl-C
_Step = Callable[[AdminClient, Progress], AppStatus]


def restart(arguments: Namespace) -> None:
    if arguments.seconds and not arguments.canary:
        raise CommandError("--for is how long a canary runs, so it needs --canary PERCENT", 2)

    def step(client: AdminClient, progress: Progress) -> AppStatus:
        if arguments.canary:
            return _try_canary(client, progress, arguments)
        request = {"app": arguments.app, "force": arguments.force}
        return _deploy(client, progress, arguments, restart=request).app

    _on_each_host(arguments, step, "restarting", "restarted")


def rollback(arguments: Namespace) -> None:
    def step(client: AdminClient, _: Progress) -> AppStatus:
        app: AppStatus = client.ask("RollbackApp", app=arguments.app)
        return app

    _on_each_host(arguments, step, "rolling back", "rolled back")
    print(deploy_results.AFTER_ROLLBACK, file=sys.stderr if arguments.json else sys.stdout)


def start(arguments: Namespace) -> None:
    client = connect(arguments)
    with _progress(f"starting {arguments.app}", client, arguments) as progress:
        app = _deploy(client, progress, arguments, start={"app": arguments.app}).app
    began = f"{app.name} has begun a run; `history` will have its result"
    show(arguments, plain(app), began if app.kind == "job" else deploy_results.outcome(app))


def stop(arguments: Namespace) -> None:
    client = connect(arguments)
    with _progress(f"stopping {arguments.app}", client, arguments):
        app = client.ask("StopApp", app=arguments.app, force=arguments.force)
    show(arguments, plain(app), deploy_results.outcome(app))


def reload(arguments: Namespace) -> int:
    with Progress("reloading") as progress:
        plan = _deploy(connect(arguments), progress, arguments, reload={"dry_run": arguments.dry_run}).reload
    show(arguments, plain(plan), deploy_results.plan(plan, arguments.dry_run))
    return 1 if plan.failed else 0


def upgrade(arguments: Namespace) -> None:
    with Progress("upgrading"):
        try:
            front = connect(arguments).ask("Upgrade")
        except CommandError as error:
            if error.fields.get("reason") != "connection_failed":
                raise
            pid = connect(arguments).ask("ListApps").front_pid  # which fails too, if nothing is running
            message = f"the old front was lost during the upgrade; front {pid} serves, and the log says more"
            raise CommandError(message, 1, **error.fields) from None
    show(arguments, plain(front), f"version {front.version} has taken over, as front {front.pid}")


def _on_each_host(arguments: Namespace, step: _Step, doing: str, did: str) -> None:
    """Take the step on one host at a time, and stop at the first host that fails."""
    fleet, done = connect_to_all(arguments), list[dict[str, Any]]()
    if len(fleet) == 1:
        with _progress(f"{doing} {arguments.app}", fleet[0], arguments) as progress:
            app = step(fleet[0], progress)
        show(arguments, plain(app), deploy_results.outcome(app))
        return
    for client in fleet:
        try:
            with Progress(f"{doing} {arguments.app} on {client.address}") as progress:
                app = step(client, progress)
        except CommandError as error:
            message = (
                f"{client.address}: {error}\nstopped there: {len(done)} of {len(fleet)} hosts were {did}"
            )
            fields = {"admin": client.address, did.replace(" ", "_"): done}
            code = _INTERRUPTED if error.exit_code == _INTERRUPTED else 1
            raise CommandError(message, code, **error.fields, **fields) from None
        done.append({"admin": client.address, **plain(app)})
        if not arguments.json:
            print(escape(f"{client.address}: {deploy_results.outcome(app)}"), flush=True)
    if arguments.json:
        print_json({"hosts": done})


def _try_canary(client: AdminClient, progress: Progress, arguments: Namespace) -> AppStatus:
    request = {"app": arguments.app, "percent": arguments.canary, "seconds": arguments.seconds}
    try:
        return _deploy(client, progress, arguments, canary=request).app
    except KeyboardInterrupt:
        client.ask("CallOffCanary", app=arguments.app)
        raise CommandError("the canary was called off, and the old release serves", _INTERRUPTED) from None


def _deploy(client: AdminClient, progress: Progress, arguments: Namespace, **action: Any) -> DeployProgress:
    """Show a deploy's output and figures as they come, and return its last message."""
    file, last = sys.stderr if arguments.json else sys.stdout, DeployProgress()
    for last in client.stream("Deploy", **action):
        if last.HasField("output"):
            progress.say(f"{last.output.app}| {last.output.message}", file)
        elif last.canary.result:
            progress.detail = str
            progress.say(deploy_results.canary_table(last.canary), file)
        elif last.HasField("canary"):
            progress.detail = partial(deploy_results.canary_line, last.canary)
    return last


def _progress(doing: str, client: AdminClient, arguments: Namespace) -> Progress:
    def detail() -> str:
        return "".join(map(deploy_results.waiting_for, client.ask("ListApps", app=arguments.app).apps))

    return Progress(doing, detail)
