"""The parent's loop: it turns signals, messages and exits into events for `Fronts`."""

import contextlib
import os
import select
import signal
import sys
import time

from app_supervisor.parent import protocol as say
from app_supervisor.parent.front_process import FrontProcess
from app_supervisor.parent.fronts import Cause, Fronts
from app_supervisor.parent.orphans import Orphans
from app_supervisor.parent.stages import Event, HandoverStage
from app_supervisor.parent.systemd import Systemd

_TICK_SECONDS = 0.25
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGTSTP, signal.SIGCHLD)


def main() -> None:
    """Run the parent. Its arguments are the command that starts a front from the code on disk."""
    # What `top` shows. Some sandboxes don't let a process change it.
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write("supervisor")
    sys.exit(Parent(sys.argv[1:]).run())


class Parent:
    def __init__(self, command: list[str]) -> None:
        self._systemd = Systemd()
        self._fronts = Fronts(command, self._systemd)
        self._orphans = Orphans()
        self._owes_reload = False

    def run(self) -> int:
        fronts = self._fronts
        signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake)
        for number in _SIGNALS:
            signal.signal(number, lambda *_: None)
        fronts.start_first()
        ticked_at = time.monotonic()
        while fronts.living or fronts.stage is not HandoverStage.STOPPING:
            if signals in self._wait(signals):
                for received in os.read(signals, 256):
                    self._on_signal(received)
            for front in list(fronts.living):
                self._read(front)
            self._reap()
            if (now := time.monotonic()) - ticked_at >= _TICK_SECONDS:
                self._tick(min(now - ticked_at, 2 * _TICK_SECONDS))
                ticked_at = now
            if fronts.stage is HandoverStage.PAUSING and fronts.recover_at <= now:
                fronts.on(Event.PAUSE_ENDED, Cause())
        return fronts.exit_code

    def _wait(self, signals: int) -> list[int]:
        poll = select.poll()
        poll.register(signals, select.POLLIN)
        for front in self._fronts.living:
            front.channel.flush()
            if front.channel.is_open:
                poll.register(
                    front.channel.socket, select.POLLIN | select.POLLOUT * bool(front.channel.unsent)
                )
        return [fd for fd, _ in poll.poll(1000 * _TICK_SECONDS)]

    def _tick(self, seconds: float) -> None:
        self._systemd.alive()
        self._orphans.note_strangers({front.pid for front in self._fronts.living})
        for front in self._fronts.living:
            front.silence += seconds
            if front.silence > front.patience and not front.has_timed_out:
                front.kill_for_silence()
        if self._owes_reload:
            self._on_signal(signal.SIGHUP)

    def _on_signal(self, number: int) -> None:
        fronts = self._fronts
        if number == signal.SIGHUP:  # forwarded to the serving front, once no other front is starting
            self._owes_reload = fronts.stage is not HandoverStage.SERVING
            if fronts.serving and not self._owes_reload:
                fronts.serving.signal(number)
        elif number == signal.SIGTSTP:
            fronts.signal_all(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            fronts.signal_all(signal.SIGCONT)
        elif number in (signal.SIGTERM, signal.SIGINT):
            fronts.stop(number)

    def _read(self, front: FrontProcess) -> None:
        fronts = self._fronts
        while message := front.channel.receive():
            (word, *arguments), fd = message
            if word == say.KEEP and fd is not None:
                front.keep(arguments[0], fd)
            elif word == say.BEGIN_UPGRADE:
                fronts.on_upgrade_asked(front, fd)
            elif fd is not None:
                if word == say.CONNECTION and fronts.serving in fronts.living:
                    fronts.serving.channel.send(word, fd=fd)
                os.close(fd)
            elif word == say.DROP:
                front.drop(arguments[0])
            elif word == say.BEAT:
                front.silence, front.patience = 0, float(arguments[0])
            elif word == say.HELLO:
                front.dump_signal, front.recovery_command = int(arguments[0]), arguments[1:]
            elif word == say.NOTIFY and fronts.stage is not HandoverStage.STOPPING:
                self._systemd.notify(arguments[0])
            elif word == say.READY and front is fronts.starting:
                fronts.on(Event.READY, Cause(arguments))
            elif word == say.SETTLED and front is fronts.serving:
                fronts.on(Event.SETTLED, Cause(arguments))
            elif word == say.ROLL_BACK and front is fronts.serving:
                fronts.on(Event.ROLLBACK_ASKED, Cause())
            elif (
                word == say.STOPPING
                and front is fronts.serving
                and fronts.stage is not HandoverStage.STOPPING
            ):
                fronts.stop()

    def _reap(self) -> None:
        fronts = self._fronts
        exits = {}
        try:
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                exits[found[0]] = os.waitstatus_to_exitcode(found[1])
        except ChildProcessError:
            pass
        dead = [front for front in fronts.living if front.pid in exits]
        fronts.living = [front for front in fronts.living if front not in dead]
        if dead:
            self._orphans.kill({front.pid for front in fronts.living})
        for front in dead:
            front.is_alive = False
        for front in dead:
            self._on_exit(front, exits[front.pid])

    def _on_exit(self, front: FrontProcess, code: int) -> None:
        if was_starting := front is self._fronts.starting:
            self._fronts.starting = None  # first, so that a READY among its last messages counts for nothing
        self._read(front)
        front.channel.close()
        self._fronts.on_exit(front, code, was_starting)
