"""The control socket, on which the front sends a template or a new worker JSON messages and descriptors."""

import json
import os
import socket
from typing import Any

Message = dict[str, Any]


def receive(control: socket.socket) -> tuple[Message, list[int]]:
    """Wait for the next message. Raises EOFError once the front has gone."""
    data, fds, _, _ = socket.recv_fds(control, 1 << 20, 4)
    if not data:
        raise EOFError
    for fd in fds:
        os.set_inheritable(fd, False)
    return json.loads(data), fds
