"""What the parent and a front say to each other.

The parent is never upgraded, so fronts of later releases speak to it too: add to this, and change nothing.

A front inherits descriptors, each named by a variable. One is its channel, on which a message is a word and
its arguments, with NUL between them, and perhaps one descriptor. Unknown words are ignored.
"""

import os
import socket

ROLE = "SUPERVISOR_ROLE"
_DESCRIPTOR = "SUPERVISOR_FD_"

# Why a front was started.
FIRST = "first"
UPGRADE = "upgrade"  # beside a front that serves, from what is on disk
RECOVERY = "recovery"  # in place of one that was lost, from what that one ran
ROLLBACK = "rollback"  # beside one that took over and then failed, from what the one before it ran

# Descriptors that the parent knows by name, or by the start of their names.
CHANNEL = "channel"
LISTENER = "listener "
SYSTEMD = "systemd "  # from socket activation
STACKS = "own stacks"  # where a front's faulthandler writes
OWN = "own "  # never passed on, and closed once all of the front's processes are dead
REPORT = "report"  # where a new front writes why it failed; it starts as the front's standard error
STDERR = "stderr"  # the real standard error, while REPORT stands in for it

# From a front.
KEEP = "keep"  # name, with a descriptor
DROP = "drop"  # name
BEAT = "beat"  # the seconds of silence after which it is to be replaced
HELLO = "hello"  # the signal that makes it write its stacks, then the command that would recover it
READY = "ready"  # what to tell the front that serves, as it retires
SETTLED = "settled"  # its apps have started; what to tell the front that asked for the upgrade
BEGIN_UPGRADE = "begin upgrade"  # with the REPORT
ROLL_BACK = "roll back"
STOPPING = "stopping"
NOTIFY = "notify"  # a message for systemd

# Either way.
CONNECTION = "connection"  # an idle client's, from a front that retires to the one that serves

# From the parent.
TAKE_OVER = "take over"
RETIRE = "retire"  # what the new front said in READY; said again at each later takeover
UPGRADE_ENDED = "upgrade ended"  # how it failed; or "", and what the new front said in SETTLED
LOST = "lost"  # a front's pid, its exit code, and for how many seconds it was silent; with its STACKS


def name_descriptors(descriptors: dict[str, int]) -> dict[str, str]:
    """The variables that tell a new process what it has inherited."""
    return {f"{_DESCRIPTOR}{fd}": name for name, fd in descriptors.items()}


def is_ours(variable: str) -> bool:
    return variable == ROLE or variable.startswith(_DESCRIPTOR)


def take_descriptors() -> dict[str, int]:
    """Return the inherited descriptors by name, and hide them and their variables from our children."""
    variables = [variable for variable in os.environ if variable.startswith(_DESCRIPTOR)]
    descriptors = {os.environ.pop(one): int(one.removeprefix(_DESCRIPTOR)) for one in variables}
    for fd in descriptors.values():
        os.set_inheritable(fd, False)
    return descriptors


class Channel:
    """A message socket that never blocks, since either end may be frozen.

    Unsent messages wait for `flush`.
    """

    def __init__(self, fd: int) -> None:
        self.socket = socket.socket(fileno=fd)
        self.socket.setblocking(False)
        self.is_open = True
        self.unsent: list[tuple[bytes, list[int]]] = []

    def send(self, *words: str, fd: int | None = None) -> None:
        self.unsent.append((b"\0".join(map(os.fsencode, words)), [] if fd is None else [os.dup(fd)]))
        self.flush()

    def flush(self) -> None:
        while self.unsent:
            message, fds = self.unsent[0]
            try:
                socket.send_fds(self.socket, [message], fds)
            except OSError as error:
                if self.is_open and not isinstance(error, ConnectionError):
                    return
            del self.unsent[0]
            for fd in fds:
                os.close(fd)

    def receive(self) -> tuple[list[str], int | None] | None:
        """The next message, if one has come."""
        try:
            message, fds, _, _ = socket.recv_fds(self.socket, 1 << 16, 1)
        except BlockingIOError:
            return None
        except ConnectionError:  # the peer died with messages unread; what it had sent can still be read
            return self.receive()
        if not message:
            self.is_open = False
            return None
        for fd in fds:
            os.set_inheritable(fd, False)
        return list(map(os.fsdecode, message.split(b"\0"))), fds[0] if fds else None

    def close(self) -> None:
        self.is_open = False
        self.socket.close()
        self.flush()
