"""`dev`: one app in the front's own process, with no parent, so that a debugger works."""

import asyncio
import os
import shlex
import sys
from argparse import Namespace

import anyio

from app_supervisor.cli import CommandError
from app_supervisor.cli.running import logging_to_stderr, plain_errors, run_loop, run_until_stopped
from app_supervisor.config.loading import load
from app_supervisor.doors.sockets.table import Sockets
from app_supervisor.front import Front, FrontSetup
from app_supervisor.host import folders
from app_supervisor.routing.admission.locks import Locks


def dev(arguments: Namespace) -> None:
    from app_supervisor.processes.workers.embedded import EmbeddedLauncher

    config, apps_file = load(arguments.apps), os.path.abspath(arguments.apps)
    if (app := config.apps.get(arguments.app)) is None:
        raise CommandError(f"there is no app {arguments.app!r}; the file has {', '.join(config.apps)}", 2)
    if app.command:
        advice = f"supervisor run {arguments.app} -- {shlex.join(app.command)}"
        raise CommandError(f"{arguments.app} is a {app.kind}; to run it on this terminal: {advice}", 2)
    # A call may stand at a breakpoint for as long as its author likes.
    app = app.model_copy(
        update={"timeout": 86400.0, "idle_timeout": None, "drain_timeout": min(2, app.drain_timeout)}
        | {"slow_after": None, "before_deploy": (), "part_of": None}
    )
    config = config.model_copy(update={"apps": {arguments.app: app}})

    state_dir = os.path.abspath(arguments.state_dir or config.server.state_dir)

    async def run() -> None:
        async with logging_to_stderr(arguments.json) as logs:
            sockets = Sockets(config, state_dir, {})
            front = Front(FrontSetup(apps_file, state_dir, sockets), config, launcher, logs, Locks())
            front.reloadable = False
            await run_until_stopped(front, _DevLifecycle(front), watch=False)

    with plain_errors():
        folders.claim_state(state_dir)
    with folders.RunFolder(arguments.apps, state_dir):
        if app.python or app.user:
            print(
                "dev runs the app with this interpreter and this user, whatever the file says",
                file=sys.stderr,
            )
        if "PYTHONBREAKPOINT" not in os.environ:
            sys.breakpointhook = _breakpoint
        launcher = EmbeddedLauncher(arguments.app, app)
        run_loop(launcher.loop, run())


class _DevLifecycle:
    """Under `dev`, in place of a `FrontLifecycle`: there is no parent, and no other front."""

    def __init__(self, front: Front) -> None:
        self._front = front

    async def begin(self) -> None:
        front = self._front
        self._starts = front.apps.apply(front.config.apps)
        await front.open()
        front.accept()

    async def serve(self) -> None:
        if any(await asyncio.gather(*self._starts.values())):
            raise CommandError("the app did not start")
        await anyio.sleep_forever()

    async def retire(self) -> None:
        """Never called, since `serve` never returns."""

    async def stop(self) -> None:
        await self._front.stop()

    def restore_admin_socket(self) -> None:
        """Do nothing, since `dev` can simply be run again."""

    def notify(self, message: str) -> None:
        """Do nothing, since `dev` does not run under systemd."""


def _breakpoint() -> None:
    """As pdb's own, except that after `continue` it leaves Ctrl-C to us."""
    import pdb

    pdb.Pdb(nosigint=True).set_trace(sys._getframe(1))
