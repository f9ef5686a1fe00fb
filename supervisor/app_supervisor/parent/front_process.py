"""One front, as the parent sees it."""

import os
import signal
import socket
import time

from app_supervisor.parent import protocol

_START_SECONDS = 60.0  # how long a new front has for its first beat
_SIGNAL_SECONDS = 0.2  # how long a silent front has to act on a signal


class FrontProcess:
    def __init__(self, role: str, command: list[str], descriptors: dict[str, int]) -> None:
        """Fork and exec the front. Raises OSError."""
        self.kept: dict[str, int] = {}
        self.recovery_command: list[str] = []
        self.dump_signal = 0
        self.patience = _START_SECONDS
        self.silence = 0.0  # counted only while the parent runs, so that a freeze of both adds nothing
        self.has_timed_out = False  # it was killed for its silence
        self.has_served = False
        self.is_alive = True
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours, theirs:
            self.pid = os.fork()
            if not self.pid:
                _become_front(role, command, descriptors | {protocol.CHANNEL: theirs.fileno()})
            self.channel = protocol.Channel(ours.detach())

    def signal(self, number: int) -> None:
        if self.is_alive:
            os.kill(self.pid, number)

    def kill_for_silence(self) -> None:
        """Have it write its stacks, and then kill it."""
        self.has_timed_out = True
        # A stopped process runs no handler. While its threads wake, any of them may take a signal, and
        # would then read the loop's stack as it changes. Once they are awake, the loop's own thread takes it.
        if os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT):
            self.signal(signal.SIGCONT)
            time.sleep(_SIGNAL_SECONDS)
        self.signal(self.dump_signal)
        time.sleep(_SIGNAL_SECONDS)
        self.signal(signal.SIGKILL)

    def inheritable(self) -> dict[str, int]:
        """Return the descriptors that this front's successor inherits."""
        return {name: fd for name, fd in self.kept.items() if not name.startswith(protocol.OWN)}

    def listeners(self) -> dict[str, int]:
        return {name: fd for name, fd in self.kept.items() if name.startswith(protocol.LISTENER)}

    def take_record(self, other: "FrontProcess") -> None:
        """Have this front's successor run what `other` ran, but on this front's sockets."""
        for name in self.inheritable().keys() - self.listeners().keys():
            self.drop(name)
        for name in other.inheritable():
            self.keep(name, other.kept.pop(name))
        self.recovery_command = other.recovery_command

    def keep(self, name: str, fd: int) -> None:
        self.drop(name)
        self.kept[name] = fd

    def drop(self, name: str) -> None:
        if name in self.kept:
            os.close(self.kept.pop(name))

    def drop_all(self, prefix: str) -> None:
        for name in list(self.kept):
            if name.startswith(prefix):
                self.drop(name)


def _become_front(role: str, command: list[str], descriptors: dict[str, int]) -> None:
    try:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        os.setsid()  # a terminal's signals go to the parent alone, which passes each on once
        if protocol.REPORT in descriptors:
            descriptors[protocol.STDERR] = os.dup(2)
            os.dup2(descriptors[protocol.REPORT], 2)
        for fd in descriptors.values():
            os.set_inheritable(fd, True)
        os.execve(
            command[0], command, os.environ | protocol.name_descriptors(descriptors) | {protocol.ROLE: role}
        )
    except OSError as error:
        os.write(2, os.fsencode(f"supervisor: can't run {command[0]}: {error.strerror}\n"))
    finally:
        os._exit(1)
