"""Which front serves and which is starting. This carries out what `stages` decides at each event."""

import contextlib
import os
import signal
import time

from app_supervisor.parent import protocol as say
from app_supervisor.parent.front_process import FrontProcess
from app_supervisor.parent.stages import Action, Event, HandoverStage, decide
from app_supervisor.parent.systemd import Systemd

_RECOVERY_TRIES = 6
_SHORT_LIFE_SECONDS = 1
_LONGEST_PAUSE_SECONDS = 5


class Cause:
    """What came with an event: a front's message, or its exit."""

    def __init__(
        self, words: list[str] | None = None, report: int = -1, how: str = "", code: int = 1
    ) -> None:
        self.words = words or []
        self.report = report
        self.how = how  # how it ended, for the operator
        self.code = code


class Fronts:
    def __init__(self, command: list[str], systemd: Systemd) -> None:
        self._command = command
        self._systemd = systemd
        self._activated = say.take_descriptors()
        self.stage = HandoverStage.BOOTING
        self._events: list[tuple[Event, Cause]] = []  # the first is being handled
        self.living: list[FrontProcess] = []
        self.serving: FrontProcess | None = None  # a dead front stays here until its replacement takes over
        self.starting: FrontProcess | None = None
        self._asker: FrontProcess | None = None  # the front that asked for the upgrade that is under way
        self._report = -1  # where the fronts of that upgrade write why they failed
        self._losses: list[tuple[list[str], int | None]] = []  # for the next front to file
        self._failed_recoveries = 0
        self.recover_at = 0.0
        self._took_over_at = 0.0
        self._short_lives = 0  # fronts in a row that were lost just after they took over
        self.exit_code = 0

    def start_first(self) -> None:
        self._start(say.FIRST, self._command, {})

    def signal_all(self, number: int) -> None:
        for front in self.living:
            front.signal(number)

    def stop(self, number: int = signal.SIGTERM) -> None:
        self.signal_all(number)
        self.on(Event.STOP, Cause())

    # Events.

    def on_upgrade_asked(self, front: FrontProcess, report: int | None) -> None:
        if report is None:
            front.channel.send(say.UPGRADE_ENDED, "the parent is out of descriptors")
        elif front is self.serving:
            self.on(Event.UPGRADE_ASKED, Cause(report=report))
        else:
            _refuse(front, report)

    def on_exit(self, front: FrontProcess, code: int, was_starting: bool) -> None:
        cause = Cause(how=_describe(front, code), code=code)
        was_lost = front.has_served and (code or front is self.serving)
        if was_lost and self.stage is not HandoverStage.STOPPING:
            self._note_loss(front, code)
        if was_starting:
            self.on(Event.START_FAILED, cause)
        elif front is self.serving:
            self.on(Event.LOST, cause)
        front.drop_all(say.OWN)
        self._forget(front)
        self._report_losses()

    def on(self, event: Event, cause: Cause) -> None:
        """Handle an event. One that an action causes waits until the other actions are done."""
        self._events.append((event, cause))
        if len(self._events) == 1:
            while self._events:
                event, cause = self._events[0]
                self.stage, actions = decide(self.stage, event)
                for action in actions:
                    self._act(action, cause)
                del self._events[0]

    # Actions.

    def _act(self, action: Action, cause: Cause) -> None:
        serving, asker = self.serving, self._asker
        match action:
            case Action.START_UPGRADE if serving:
                self._asker, self._report = serving, cause.report
                self._start(say.UPGRADE, self._command, serving.inheritable() | {say.REPORT: self._report})
            case Action.START_ROLLBACK if serving and asker:
                descriptors = asker.inheritable() | serving.listeners() | {say.REPORT: self._report}
                self._start(say.ROLLBACK, asker.recovery_command, descriptors)
            case Action.START_RECOVERY if serving:
                self._start(say.RECOVERY, serving.recovery_command, serving.inheritable())
            case Action.ABANDON_START if self.starting:
                self.starting.signal(signal.SIGTERM)
                self.starting = None
            case Action.HAND_OVER if self.starting:
                self._hand_over(self.starting, cause.words)
            case Action.TELL_SYSTEMD:
                self._systemd.notify("READY=1")
            case Action.REFUSE if serving:
                _refuse(serving, cause.report)
            case Action.ANSWER_DONE:
                self._answer("", *cause.words)
            case Action.ANSWER_FAILED:
                self._answer(f"the new front {cause.how}")
            case Action.ANSWER_ROLLED_BACK:
                self._answer("it was rolled back" + (cause.how and f", and the new front {cause.how}"))
            case Action.ANSWER_NOT_ROLLED_BACK:
                self._answer(f"the new front goes on serving, since the one for a rollback {cause.how}")
            case Action.RESTORE_OLD_RECORD if serving and asker:
                serving.take_record(asker)
            case Action.PAUSE_AFTER_LOSS:
                self._pause_after_loss()
            case Action.PAUSE_OR_GIVE_UP:
                self._pause_or_give_up(cause.how)
            case Action.KEEP_EXIT_CODE:
                self.exit_code = 128 - cause.code if cause.code < 0 else cause.code  # as a shell would
            case Action.ANNOUNCE_STOP:
                self._systemd.notify("STOPPING=1")

    def _start(self, role: str, command: list[str], descriptors: dict[str, int]) -> None:
        try:
            self.starting = FrontProcess(role, command, descriptors | self._activated)
        except OSError as error:
            self.on(Event.START_FAILED, Cause(how=f"could not be given a process: {error.strerror}"))
        else:
            self.living.append(self.starting)

    def _hand_over(self, front: FrontProcess, urgent_apps: list[str]) -> None:
        previous, self.serving, self.starting = self.serving, front, None
        front.channel.send(say.TAKE_OVER)
        for earlier in self.living:  # one from an earlier upgrade may still be running an urgent app
            if earlier.has_served:
                earlier.channel.send(say.RETIRE, *urgent_apps)
        front.has_served, self._took_over_at, self._failed_recoveries = True, time.monotonic(), 0
        if previous:
            # A socket that the new front does not want must close with the old one's copy of it.
            previous.drop_all(say.LISTENER)
            self._forget(previous)
        self._report_losses()

    def _answer(self, failure: str, *words: str) -> None:
        if asker := self._asker:
            self._asker = None
            os.close(self._report)
            asker.channel.send(say.UPGRADE_ENDED, failure, *words)
            self._forget(asker)

    def _pause_after_loss(self) -> None:
        now = time.monotonic()
        self._short_lives = self._short_lives + 1 if now - self._took_over_at < _SHORT_LIFE_SECONDS else 0
        # A front that always crashes would otherwise take a whole core, and fill the incidents.
        self.recover_at = now + min(max(0, self._short_lives - 3), _LONGEST_PAUSE_SECONDS)

    def _pause_or_give_up(self, how: str) -> None:
        self._failed_recoveries += 1
        self.recover_at = time.monotonic() + 0.1 * 2**self._failed_recoveries
        if self._failed_recoveries >= _RECOVERY_TRIES:
            self.exit_code = 1  # so that callers are refused, and whatever started us can try again
            self.stop()
            message = f"supervisor: giving up after {_RECOVERY_TRIES} tries, since the new front {how}\n"
            with contextlib.suppress(OSError):  # the log's disk may be full
                os.write(2, message.encode())

    # What fronts leave behind.

    def _note_loss(self, front: FrontProcess, code: int) -> None:
        silence = f"{front.patience:g}" if front.has_timed_out else ""
        self._losses.append(([str(front.pid), str(code), silence], front.kept.pop(say.STACKS, None)))

    def _report_losses(self) -> None:
        while self._losses and self.serving in self.living:
            arguments, stacks = self._losses.pop(0)
            self.serving.channel.send(say.LOST, *arguments, fd=stacks)
            if stacks is not None:
                os.close(stacks)

    def _forget(self, front: FrontProcess) -> None:
        """Close the descriptors that a front left with us, unless a recovery or rollback may need them."""
        if front not in (self.serving, self._asker):
            for name in front.inheritable():
                front.drop(name)


def _refuse(front: FrontProcess, report: int) -> None:
    os.close(report)
    front.channel.send(say.UPGRADE_ENDED, "another front is starting, or this one is stopping")


def _describe(front: FrontProcess, code: int) -> str:
    if front.has_timed_out:
        return f"was silent for {front.patience:g} s"
    return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
