"""A front's life under the parent: start the apps, take over, serve, and retire when replaced."""

import asyncio
import json
import logging
import os
from enum import Enum, auto
from importlib.metadata import version

import anyio

from app_protos.admin_pb2 import UpgradeResponse
from app_protos.errors import CallError, shorten
from app_protos.process.memory_files import memory_file
from app_supervisor.config import ConfigError
from app_supervisor.config.kinds import AppKind
from app_supervisor.front import Front
from app_supervisor.handover import losses, packages
from app_supervisor.handover.front_record import FrontRecord
from app_supervisor.handover.inheritance import Inheritance
from app_supervisor.handover.parent_link import ParentLink, read_all
from app_supervisor.handover.proving import await_start, prove_apps
from app_supervisor.host import folders
from app_supervisor.keeping.plan.app_state import Reply
from app_supervisor.parent import protocol as say
from app_supervisor.processes import StartError
from app_supervisor.text.masking import mask

log = logging.getLogger("app_supervisor")


class _FrontStage(Enum):
    """Commands may change the apps only while it is SERVING."""

    STARTING = auto()  # until the parent says TAKE_OVER
    SETTLING = auto()  # an upgrade's new front, until its last apps have started or its rollback has failed
    SERVING = auto()
    UPGRADING = auto()  # it has asked for an upgrade, and still serves
    RETIRING = auto()


class FrontLifecycle:
    def __init__(self, front: Front, link: ParentLink, inheritance: Inheritance) -> None:
        self._front = front
        self._link = link
        self._inheritance = inheritance
        self._states = inheritance.states
        self._before = inheritance.before
        self._record = FrontRecord(link, front.apps, front.access)
        self._starts: dict[str, Reply] = {}
        self._stage = _FrontStage.STARTING
        self._first_stage = _FrontStage.SETTLING if link.role == say.UPGRADE else _FrontStage.SERVING
        self._reached = {stage: asyncio.Event() for stage in _FrontStage}
        self._sealed = asyncio.Event()
        self._urgent: set[str] = set()  # the apps that a later front can't start until ours are gone
        self._upgrade: asyncio.Future[list[str]] | None = None
        self._report = -1
        # Only an upgrade reports it. It is read now, since a failure would later cost the calls in flight.
        self._version = version("app-supervisor") if link.role == say.UPGRADE else ""
        front.upgrade = self.upgrade

    def _become(self, stage: _FrontStage, only_from: _FrontStage | None = None) -> None:
        if only_from in (None, self._stage):
            self._stage, self._front.upgrading = stage, stage is not _FrontStage.SERVING
            self._reached[stage].set()

    # Taking over.

    async def begin(self) -> None:
        """Start the apps and take over. Returns once this front accepts. Raises StartError or InUseError."""
        front, link = self._front, self._link
        front.services.start("link with the parent", self._listen_to_parent)
        stopped = {name for name, app in self._before.items() if app.stopped}
        later = [name for name in self._states if link.has_predecessor and self._must_take_turns(name)]
        if not link.has_predecessor:
            front.sockets.listen()  # every port is taken before any app runs
        first = {name: state for name, state in self._states.items() if name not in later}
        self._starts = front.apps.resume(first, stopped)
        if link.has_predecessor:
            if link.role == say.UPGRADE:
                await prove_apps(self._front.apps, self._starts, self._before)
                self._starts = {}
            else:
                await self._wait_for_unblocked_starts()
            front.sockets.listen()
            self._starts |= front.apps.resume({name: self._states[name] for name in later}, stopped)
            front.apps.put_in_order(self._states)
        await front.open()
        for name, sock in front.sockets.named().items():
            link.keep(name, sock.fileno())
        await self._record.open(self._inheritance.basis)
        link.send(say.HELLO, str(losses.leave_stacks(link)), *packages.recovery_command())
        link.send(say.READY, *{*later, *front.apps.dependencies.locks.blocked})
        await self._reached[self._first_stage].wait()
        front.accept()
        front.services.start("record for a recovery", self._record.keep_current)

    def _must_take_turns(self, name: str) -> bool:
        """Whether the app can start only as the earlier front's copy stops, or follows one that can."""
        for one in (name, self._states[name].release.settings.part_of):
            if one in self._before and one in self._states:
                settings = self._states[one].release.settings
                if self._before[one].exclusive or settings.exclusive or settings.kind is AppKind.COMMAND:
                    return True
        return False

    async def _wait_for_unblocked_starts(self) -> None:
        """Wait for the apps of a rollback, but not for one that only the failed upgrade made exclusive.

        The front that serves keeps that one's worker until we take over.
        """
        blocked = self._front.apps.dependencies.locks.blocked
        while waiting := [one for name, one in self._starts.items() if not (one.done() or name in blocked)]:
            await asyncio.wait(waiting, timeout=0.05)

    # Serving.

    async def serve(self) -> None:
        """Returns once another front has taken over."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._finish_starting)
            await self._reached[_FrontStage.RETIRING].wait()
            tasks.cancel_scope.cancel()

    async def retire(self) -> None:
        log.info("a new front has taken over; this one (pid %d) drains", os.getpid())
        self._record.close()
        await self._front.retire(
            self._urgent, lambda fd: self._link.send(say.CONNECTION, fd=fd), self._sealed.set
        )
        with anyio.move_on_after(1):
            await self._link.flush()
        if self._upgrade:
            await asyncio.wait([self._upgrade])
        await self._front.close(patience=1)

    async def _finish_starting(self) -> None:
        """Wait for the apps that had not started when this front took over."""
        if self._link.role == say.UPGRADE:
            try:
                await prove_apps(self._front.apps, self._starts, self._before)
            except StartError as error:
                await self._link.roll_back(str(error))
                log.error("the upgrade could not be rolled back, so this front goes on serving")
                return
            finally:
                self._become(_FrontStage.SERVING, only_from=_FrontStage.SETTLING)
        else:
            locks, keepers = self._front.apps.dependencies.locks, self._front.apps.keepers
            await asyncio.gather(
                *(await_start(keepers[name], one, locks) for name, one in self._starts.items())
            )
        about = {"pid": os.getpid(), "version": self._version, "listeners": self._front.listeners}
        self._link.send(say.SETTLED, json.dumps(about))

    async def upgrade(self) -> UpgradeResponse:
        """Ask the parent for a new front, and wait for the outcome.

        Raises CallError. Cancelling this does not cancel the upgrade.
        """
        self._front.check_can_change()
        self._check_no_deploy()
        self._record.save()
        try:
            self._report = memory_file("report")
            self._link.send(say.BEGIN_UPGRADE, fd=self._report)
        except OSError as error:
            raise CallError("app_unavailable", f"the upgrade can't begin: {error.strerror}") from None
        self._become(_FrontStage.UPGRADING)
        self._upgrade = asyncio.get_running_loop().create_future()
        failure, *about = await asyncio.shield(self._upgrade)
        if self._stage is _FrontStage.RETIRING:
            await self._sealed.wait()  # so that whatever the operator does next reaches the new front
        if failure:
            raise CallError("start_failed", failure, code="FAILED_PRECONDITION")
        known = UpgradeResponse.DESCRIPTOR.fields_by_name
        return UpgradeResponse(
            **{name: value for name, value in json.loads(about[0]).items() if name in known}
        )

    def _check_no_deploy(self) -> None:
        """The new front would cut short a canary or a rollback, and could run a `before_deploy` twice."""
        for name, keeper in self._front.apps.keepers.items():
            for deploy in keeper.view.deploys:
                if deploy.canary or deploy.is_rollback or deploy.release.settings.before_deploy:
                    raise CallError(
                        "app_unavailable", f"{name} is being deployed; try again when that has ended"
                    )

    async def stop(self) -> None:
        """Stop, and the whole supervisor with us if this front serves.

        The parent must drop its copies of the sockets, or the ports would stay open.
        """
        self._record.close()
        self._link.send(say.STOPPING)
        for name in self._front.sockets.named():
            self._link.send(say.DROP, name)
        await self._front.stop()
        self._inheritance.run_folder.unlock()

    def restore_admin_socket(self) -> None:
        """Put back a socket or state folder that was removed, since no command can reach us without it."""
        front = self._front
        if not (front.stopping or folders.has_admin_socket(front.state_dir)):
            try:
                self._inheritance.claim_state(front.state_dir)
                front.replace_admin_socket()
            except (ConfigError, folders.InUseError) as error:
                log.error("the admin socket is gone, and can't be put back: %s", error)

    def notify(self, message: str) -> None:
        """Send a message to systemd, through the parent."""
        self._link.send(say.NOTIFY, message)

    # What the parent says.

    async def _listen_to_parent(self) -> None:
        handlers = {
            say.TAKE_OVER: lambda *_: self._become(self._first_stage),
            say.RETIRE: self._on_retire,
            say.UPGRADE_ENDED: self._on_upgrade_ended,
            say.CONNECTION: self._on_connection,
            say.LOST: self._on_lost,
        }
        await self._link.run(self._front.config.server.hang_timeout, handlers)

    def _on_retire(self, urgent: list[str], _: int | None) -> None:
        self._urgent.update(urgent)
        self._become(_FrontStage.RETIRING)

    def _on_upgrade_ended(self, words: list[str], _: int | None) -> None:
        failure, *about = words
        reason = mask(shorten(read_all(self._report).decode(errors="replace").strip(), 50_000))
        os.close(self._report)
        if failure:
            if self._stage is _FrontStage.RETIRING:
                failure = f"the upgrade failed: {failure}\n{reason}".strip()
            else:
                failure = f"the upgrade failed, and the old front goes on serving:\n{reason or failure}"
            log.error("%s", failure)
        self._become(_FrontStage.SERVING, only_from=_FrontStage.UPGRADING)
        assert self._upgrade
        self._upgrade.set_result([failure, *about])

    def _on_connection(self, _: list[str], fd: int | None) -> None:
        if fd is not None:  # None if this process was out of descriptors
            self._front.adopt(fd)

    def _on_lost(self, words: list[str], stacks: int | None) -> None:
        pid, exit_code, silence = words[:3]
        self._front.incidents.add(losses.incident(int(pid), int(exit_code), silence, stacks))
