"""The parent's loop: it turns signals, messages and exits into events, and does what `stages` decides."""

import contextlib
import os
import select
import signal
import sys
import time

from app_supervisor.parent import protocol as say
from app_supervisor.parent.front_process import FrontProcess
from app_supervisor.parent.orphans import Orphans
from app_supervisor.parent.stages import Action, Event, HandoverStage, decide
from app_supervisor.parent.systemd import Systemd

_TICK_SECONDS = 0.25
_DUMP_SECONDS = 0.2  # for a silent front to write its stacks
_RECOVERY_TRIES = 6
_SHORT_LIFE_SECONDS = 1
_LONGEST_PAUSE_SECONDS = 5
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGTSTP, signal.SIGCHLD)


def main() -> None:
    """Run the parent. Its arguments are the command that starts a front from the code on disk."""
    # What `top` shows. Some sandboxes don't let a process change it.
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write("supervisor")
    sys.exit(Parent(sys.argv[1:]).run())


class _Cause:
    """What came with an event: the front that caused it, and that front's message or exit."""

    def __init__(
        self,
        front: FrontProcess | None = None,
        words: list[str] | None = None,
        report: int = -1,
        how: str = "",
        code: int = 1,
    ) -> None:
        self.front = front
        self.words = words or []
        self.report = report
        self.how = how  # how it ended, for the operator
        self.code = code


class Parent:
    def __init__(self, command: list[str]) -> None:
        self._command = command
        self._systemd = Systemd()
        self._activated = say.take_descriptors()
        self._stage = HandoverStage.BOOTING
        self._events: list[tuple[Event, _Cause]] = []  # the first is being handled
        self._living: list[FrontProcess] = []
        self._serving: FrontProcess | None = None  # a dead front stays here until its replacement takes over
        self._starting: FrontProcess | None = None
        self._asker: FrontProcess | None = None  # the front that asked for the upgrade that is under way
        self._report = -1  # where the fronts of that upgrade write why they failed
        self._losses: list[tuple[list[str], int | None]] = []  # for the next front to file
        self._failed_recoveries = 0
        self._recover_at = 0.0
        self._took_over_at = 0.0
        self._short_lives = 0  # fronts in a row that were lost just after they took over
        self._owes_reload = False
        self._exit_code = 0
        self._orphans = Orphans()

    def run(self) -> int:
        signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake)
        for number in _SIGNALS:
            signal.signal(number, lambda *_: None)
        self._start(say.FIRST, self._command, {})
        ticked_at = time.monotonic()
        while self._living or self._stage is not HandoverStage.STOPPING:
            if signals in self._wait(signals):
                for received in os.read(signals, 256):
                    self._on_signal(received)
            for front in list(self._living):
                self._read(front)
            self._reap()
            if (now := time.monotonic()) - ticked_at >= _TICK_SECONDS:
                self._tick(min(now - ticked_at, 2 * _TICK_SECONDS))
                ticked_at = now
            if self._stage is HandoverStage.PAUSING and self._recover_at <= now:
                self._on(Event.PAUSE_ENDED, _Cause())
        return self._exit_code

    def _wait(self, signals: int) -> list[int]:
        poll = select.poll()
        poll.register(signals, select.POLLIN)
        for front in self._living:
            front.channel.flush()
            if front.channel.is_open:
                poll.register(
                    front.channel.socket, select.POLLIN | select.POLLOUT * bool(front.channel.unsent)
                )
        return [fd for fd, _ in poll.poll(1000 * _TICK_SECONDS)]

    def _tick(self, seconds: float) -> None:
        self._systemd.alive()
        self._orphans.note_strangers({front.pid for front in self._living})
        for front in self._living:
            front.silence += seconds
            if front.silence > front.patience and not front.is_condemned:
                front.is_condemned = True
                front.signal(front.dump_signal)
                front.signal(signal.SIGCONT)  # a stopped process runs no handler
                time.sleep(_DUMP_SECONDS)
                front.signal(signal.SIGKILL)
        if self._owes_reload:
            self._on_signal(signal.SIGHUP)

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGHUP:  # forwarded to the serving front, once no other front is starting
            self._owes_reload = self._stage is not HandoverStage.SERVING
            if self._serving and not self._owes_reload:
                self._serving.signal(number)
        elif number == signal.SIGTSTP:
            self._signal_all(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            self._signal_all(signal.SIGCONT)
        elif number in (signal.SIGTERM, signal.SIGINT):
            self._stop(number)

    def _signal_all(self, number: int) -> None:
        for front in self._living:
            front.signal(number)

    def _stop(self, number: int = signal.SIGTERM) -> None:
        self._signal_all(number)
        self._on(Event.STOP, _Cause())

    # Events.

    def _read(self, front: FrontProcess) -> None:
        while message := front.channel.receive():
            (word, *arguments), fd = message
            if word == say.KEEP and fd is not None:
                front.keep(arguments[0], fd)
            elif word == say.BEGIN_UPGRADE:
                self._on_upgrade_asked(front, fd)
            elif fd is not None:
                if word == say.CONNECTION and self._serving in self._living:
                    self._serving.channel.send(word, fd=fd)
                os.close(fd)
            elif word == say.DROP:
                front.drop(arguments[0])
            elif word == say.BEAT:
                front.silence, front.patience = 0, float(arguments[0])
            elif word == say.HELLO:
                front.dump_signal, front.recovery_command = int(arguments[0]), arguments[1:]
            elif word == say.NOTIFY and self._stage is not HandoverStage.STOPPING:
                self._systemd.notify(arguments[0])
            elif word == say.READY and front is self._starting:
                self._on(Event.READY, _Cause(front, arguments))
            elif word == say.SETTLED and front is self._serving:
                self._on(Event.SETTLED, _Cause(front, arguments))
            elif word == say.ROLL_BACK and front is self._serving:
                self._on(Event.ROLLBACK_ASKED, _Cause(front))
            elif (
                word == say.STOPPING and front is self._serving and self._stage is not HandoverStage.STOPPING
            ):
                self._stop()

    def _on_upgrade_asked(self, front: FrontProcess, report: int | None) -> None:
        if report is None:
            front.channel.send(say.UPGRADE_ENDED, "the parent is out of descriptors")
        elif front is self._serving:
            self._on(Event.UPGRADE_ASKED, _Cause(front, report=report))
        else:
            _refuse(front, report)

    def _reap(self) -> None:
        exits = {}
        try:
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                exits[found[0]] = os.waitstatus_to_exitcode(found[1])
        except ChildProcessError:
            pass
        dead = [front for front in self._living if front.pid in exits]
        self._living = [front for front in self._living if front not in dead]
        if dead:
            self._orphans.kill({front.pid for front in self._living})
        for front in dead:
            front.is_alive = False
        for front in dead:
            self._on_exit(front, exits[front.pid])

    def _on_exit(self, front: FrontProcess, code: int) -> None:
        if was_starting := front is self._starting:
            self._starting = None  # first, so that a READY among its last messages counts for nothing
        self._read(front)
        front.channel.close()
        cause = _Cause(front, how=_describe(front, code), code=code)
        if (
            front.has_served
            and (code or front is self._serving)
            and self._stage is not HandoverStage.STOPPING
        ):
            self._note_loss(front, code)
        if was_starting:
            self._on(Event.START_FAILED, cause)
        elif front is self._serving:
            self._on(Event.LOST, cause)
        front.drop_all(say.OWN)
        self._forget(front)
        self._report_losses()

    def _on(self, event: Event, cause: _Cause) -> None:
        """Handle an event. One that an action causes waits until the other actions are done."""
        self._events.append((event, cause))
        if len(self._events) == 1:
            while self._events:
                event, cause = self._events[0]
                self._stage, actions = decide(self._stage, event)
                for action in actions:
                    self._act(action, cause)
                del self._events[0]

    # Actions.

    def _act(self, action: Action, cause: _Cause) -> None:
        serving, asker = self._serving, self._asker
        match action:
            case Action.START_UPGRADE if serving:
                self._asker, self._report = serving, cause.report
                self._start(say.UPGRADE, self._command, serving.inheritable() | {say.REPORT: self._report})
            case Action.START_ROLLBACK if serving and asker:
                descriptors = asker.inheritable() | serving.listeners() | {say.REPORT: self._report}
                self._start(say.ROLLBACK, asker.recovery_command, descriptors)
            case Action.START_RECOVERY if serving:
                self._start(say.RECOVERY, serving.recovery_command, serving.inheritable())
            case Action.ABANDON_START if self._starting:
                self._starting.signal(signal.SIGTERM)
                self._starting = None
            case Action.HAND_OVER if self._starting:
                self._hand_over(self._starting, cause.words)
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
                self._exit_code = 128 - cause.code if cause.code < 0 else cause.code  # as a shell would
            case Action.ANNOUNCE_STOP:
                self._systemd.notify("STOPPING=1")

    def _start(self, role: str, command: list[str], descriptors: dict[str, int]) -> None:
        try:
            self._starting = FrontProcess(role, command, descriptors | self._activated)
        except OSError as error:
            self._on(Event.START_FAILED, _Cause(how=f"could not be given a process: {error.strerror}"))
        else:
            self._living.append(self._starting)

    def _hand_over(self, front: FrontProcess, urgent_apps: list[str]) -> None:
        previous, self._serving, self._starting = self._serving, front, None
        front.channel.send(say.TAKE_OVER)
        for earlier in self._living:  # one from an earlier upgrade may still be running an urgent app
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
        self._recover_at = now + min(max(0, self._short_lives - 3), _LONGEST_PAUSE_SECONDS)

    def _pause_or_give_up(self, how: str) -> None:
        self._failed_recoveries += 1
        self._recover_at = time.monotonic() + 0.1 * 2**self._failed_recoveries
        if self._failed_recoveries >= _RECOVERY_TRIES:
            self._exit_code = 1  # so that callers are refused, and whatever started us can try again
            self._stop()
            message = f"supervisor: giving up after {_RECOVERY_TRIES} tries, since the new front {how}\n"
            with contextlib.suppress(OSError):  # the log's disk may be full
                os.write(2, message.encode())

    # What fronts leave behind.

    def _note_loss(self, front: FrontProcess, code: int) -> None:
        silence = f"{front.patience:g}" if front.is_condemned else ""
        self._losses.append(([str(front.pid), str(code), silence], front.kept.pop(say.STACKS, None)))

    def _report_losses(self) -> None:
        while self._losses and self._serving in self._living:
            arguments, stacks = self._losses.pop(0)
            self._serving.channel.send(say.LOST, *arguments, fd=stacks)
            if stacks is not None:
                os.close(stacks)

    def _forget(self, front: FrontProcess) -> None:
        """Close the descriptors that a front left with us, unless a recovery or rollback may need them."""
        if front not in (self._serving, self._asker):
            for name in front.inheritable():
                front.drop(name)


def _refuse(front: FrontProcess, report: int) -> None:
    os.close(report)
    front.channel.send(say.UPGRADE_ENDED, "another front is starting, or this one is stopping")


def _describe(front: FrontProcess, code: int) -> str:
    if front.is_condemned:
        return f"was silent for {front.patience:g} s"
    return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
