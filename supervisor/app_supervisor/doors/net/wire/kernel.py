"""What only the kernel knows of a connection, or can do to it. None of these fails on a closed socket."""

import contextlib
import fcntl
import select
import socket
import struct
import termios

_CLOSED = (OSError, ValueError)
_KEEPALIVE_SECONDS = 5


def undelivered(sock: socket.socket) -> int:
    """How many written bytes the peer has yet to acknowledge. The kernel can hold megabytes."""
    with contextlib.suppress(*_CLOSED):
        return int(struct.unpack("i", fcntl.ioctl(sock.fileno(), termios.TIOCOUTQ, bytes(4)))[0])
    return 0


def has_hung_up(sock: socket.socket) -> bool:
    """Whether the peer is known to have gone. Over TCP that takes a write, or a keepalive probe."""
    with contextlib.suppress(*_CLOSED):
        poll = select.poll()
        poll.register(sock.fileno(), 0)  # hang-ups and errors are always reported
        return bool(poll.poll(0))
    return True


def probe_often(sock: socket.socket) -> None:
    """Send TCP keepalive probes within seconds, where the default is hours."""
    with contextlib.suppress(*_CLOSED):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)


def set_reset_on_close(sock: socket.socket, reset: bool) -> None:
    """With `reset`, closing the socket gives a TCP peer an error, even if this process is killed."""
    with contextlib.suppress(*_CLOSED):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
