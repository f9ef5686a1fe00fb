"""Which front serves: start one, replace one that is lost, and see an upgrade through.

Each new front says READY, and is told to TAKE_OVER. Once its apps have started, it says SETTLED.

- If the FIRST front exits before that, so does the parent.
- If the front that serves dies, or is silent, a RECOVERY front runs what it ran.
- The front that serves may ask for an UPGRADE front. If that exits, nothing has changed. If it takes over
  and then asks to ROLL_BACK, a ROLLBACK front runs what the asker ran.

When one front takes over, the one before it is told to retire, and exits once it has drained.
"""

import contextlib
import os
import select
import signal
import sys
import time

from app_supervisor.parent import protocol as say
from app_supervisor.parent.child import Child
from app_supervisor.parent.orphans import Orphans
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


class Parent:
    def __init__(self, command: list[str]) -> None:
        self._command = command
        self._systemd = Systemd()
        self._activated = say.take_descriptors()
        self._living: list[Child] = []
        self._serving: Child | None = None  # a dead front stays here until its replacement takes over
        self._starting: Child | None = None
        self._upgrading: Child | None = None  # the front that asked for the upgrade that is under way
        self._report = -1
        self._losses: list[tuple[list[str], int | None]] = []  # for the next front to file
        self._failed_recoveries = 0
        self._recover_at = 0.0
        self._took_over_at = 0.0
        self._short_lives = 0  # fronts in a row that were lost just after they took over
        self._owes_reload = False
        self._is_stopping = False
        self._exit_code = 0
        self._orphans = Orphans()

    def run(self) -> int:
        signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake)
        for number in _SIGNALS:
            signal.signal(number, lambda *_: None)
        self._start(say.FIRST, self._command, {})
        ticked_at = time.monotonic()
        while self._living or self._recover_at:
            if signals in self._wait(signals):
                for received in os.read(signals, 256):
                    self._on_signal(received)
            for front in list(self._living):
                self._read(front)
            self._reap()
            if (now := time.monotonic()) - ticked_at >= _TICK_SECONDS:
                self._tick(min(now - ticked_at, 2 * _TICK_SECONDS))
                ticked_at = now
            if 0 < self._recover_at <= now:
                self._recover()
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
            self._owes_reload = bool(self._starting or self._upgrading or self._recover_at)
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
        if not self._is_stopping:
            self._is_stopping, self._recover_at = True, 0
            self._systemd.notify("STOPPING=1")

    # What fronts say.

    def _read(self, front: Child) -> None:
        while message := front.channel.receive():
            (word, *arguments), fd = message
            if word == say.KEEP and fd is not None:
                front.drop(arguments[0])
                front.kept[arguments[0]] = fd
            elif word == say.BEGIN_UPGRADE and fd is not None:
                self._begin_upgrade(front, fd)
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
            elif word == say.READY:
                self._hand_over(front, arguments)
            elif word == say.SETTLED:
                self._on_settled(front, arguments)
            elif word == say.ROLL_BACK:
                self._roll_back(front)
            elif word == say.STOPPING and front is self._serving and not self._is_stopping:
                self._stop()
            elif word == say.NOTIFY and not self._is_stopping:
                self._systemd.notify(arguments[0])

    def _begin_upgrade(self, front: Child, report: int) -> None:
        if self._upgrading or self._starting or self._is_stopping or front is not self._serving:
            os.close(report)
            front.channel.send(say.UPGRADE_ENDED, "another front is starting, or this one is stopping")
        else:
            self._upgrading, self._report = front, report
            self._start(say.UPGRADE, self._command, front.inheritable() | {say.REPORT: report})

    def _roll_back(self, front: Child) -> None:
        if self._upgrading and front is self._serving and not self._is_stopping:
            listeners = {name: fd for name, fd in front.kept.items() if name.startswith(say.LISTENER)}
            descriptors = self._upgrading.inheritable() | listeners | {say.REPORT: self._report}
            self._start(say.ROLLBACK, self._upgrading.recovery_command, descriptors)

    def _hand_over(self, front: Child, word_to_previous: list[str]) -> None:
        if front is not self._starting or self._is_stopping:
            return
        previous, self._serving, self._starting = self._serving, front, None
        front.has_served, self._took_over_at = True, time.monotonic()
        front.channel.send(say.TAKE_OVER)
        if previous:
            # A socket that the new front does not want must close with the old one's copy of it.
            previous.drop_all(say.LISTENER)
            previous.channel.send(say.RETIRE, *word_to_previous)
            self._forget(previous)
        self._report_losses()

    def _on_settled(self, front: Child, word_to_asker: list[str]) -> None:
        if front is self._serving and not self._is_stopping:
            self._systemd.notify("READY=1")
            if front.role == say.UPGRADE:
                self._end_upgrade("", *word_to_asker)
            elif front.role == say.ROLLBACK:
                self._end_upgrade("it was rolled back")

    def _end_upgrade(self, failure: str, *words: str) -> None:
        if asker := self._upgrading:
            self._upgrading = None
            os.close(self._report)
            asker.channel.send(say.UPGRADE_ENDED, failure, *words)
            self._forget(asker)

    # Starts and exits.

    def _start(self, role: str, command: list[str], descriptors: dict[str, int]) -> None:
        try:
            self._starting = Child(role, command, descriptors | self._activated)
        except OSError as error:
            self._on_failed_start(role, f"no process could be made for the new front: {error.strerror}", 1)
        else:
            self._living.append(self._starting)

    def _recover(self) -> None:
        assert self._serving
        self._recover_at = 0
        self._start(say.RECOVERY, self._serving.recovery_command, self._serving.inheritable())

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

    def _on_exit(self, front: Child, code: int) -> None:
        was_starting = front is self._starting
        if was_starting:
            self._starting = None
        self._read(front)
        front.channel.close()
        if self._is_stopping:
            if front is self._serving:
                self._exit_code = _as_shell_would(code)
        elif was_starting:
            self._on_failed_start(front.role, _describe(front, code), code)
        elif front is self._serving:
            self._note_loss(front, code)
            self._on_loss(front, code)
        elif code and front.has_served:  # it was retiring
            self._note_loss(front, code)
        front.drop_all(say.OWN)
        self._forget(front)
        self._report_losses()

    def _on_loss(self, front: Child, code: int) -> None:
        if self._starting:
            self._starting.signal(signal.SIGTERM)
            self._starting = None
        self._end_upgrade(f"{_describe(front, code)} as it took over, and is being recovered")
        now = time.monotonic()
        self._short_lives = self._short_lives + 1 if now - self._took_over_at < _SHORT_LIFE_SECONDS else 0
        # A front that always crashes would otherwise take a whole core, and fill the incidents.
        pause = min(max(0, self._short_lives - 3), _LONGEST_PAUSE_SECONDS)
        self._recover_at, self._failed_recoveries = now + pause, 0

    def _on_failed_start(self, role: str, how: str, code: int) -> None:
        if role == say.FIRST:
            self._exit_code = _as_shell_would(code)
        elif role == say.RECOVERY:
            self._retry_recovery(how)
        else:
            self._end_upgrade(how)

    def _retry_recovery(self, how: str) -> None:
        self._failed_recoveries += 1
        if self._failed_recoveries < _RECOVERY_TRIES:
            self._recover_at = time.monotonic() + 0.1 * 2**self._failed_recoveries
        else:  # exit, so that callers are refused and whatever started us can try again
            self._exit_code = 1
            self._stop()
            print(f"supervisor: giving up after {_RECOVERY_TRIES} tries, since {how}", file=sys.stderr)

    def _note_loss(self, front: Child, code: int) -> None:
        silence = f"{front.patience:g}" if front.is_condemned else ""
        self._losses.append(([str(front.pid), str(code), silence], front.kept.pop(say.STACKS, None)))

    def _report_losses(self) -> None:
        while self._losses and self._serving in self._living:
            arguments, stacks = self._losses.pop(0)
            self._serving.channel.send(say.LOST, *arguments, fd=stacks)
            if stacks is not None:
                os.close(stacks)

    def _forget(self, front: Child) -> None:
        """Close the descriptors that a front left with us, unless a recovery or rollback may need them."""
        if front not in (self._serving, self._upgrading):
            for name in front.inheritable():
                front.drop(name)


def _describe(front: Child, code: int) -> str:
    if front.is_condemned:
        return f"the new front was silent for {front.patience:g} s"
    return f"the new front {f'was killed by signal {-code}' if code < 0 else f'exited with code {code}'}"


def _as_shell_would(code: int) -> int:
    return 128 - code if code < 0 else code
