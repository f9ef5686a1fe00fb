"""The chaos run's HTTP clients, which are slow, pause and half-close. They check each byte of a reply."""

import json
import socket
import sys
import time

import h11

from harness import APPS
from on_the_wire import dial

sys.path.append(str(APPS))
from flowing import body, digest

HABITS = ("prompt", "slow reader", "pausing reader", "slow sender", "half-closes", "half-closes late")
LONGEST_PAUSE = 1.5


def fetch(address, app, number, dice):
    """Make one web request. Returns "ok", an error's reason, "cut" if the client could tell, or "damaged"."""
    habit, version = dice.choice(HABITS), dice.choice(["1.0", "1.1"])
    upload = body(dice.choice([0, 500, 200_000]))
    size = dice.choice([10, 200_000, 200_000, 4_000_000])
    target = f"/{app}/?id={number}&size={size}&sized={dice.randrange(2)}"
    head = f"PUT {target} HTTP/{version}\r\nHost: localhost\r\nContent-Length: {len(upload)}\r\n\r\n"
    try:
        with dial(address, head.encode(), receive_buffer=64 << 10) as client:
            _send(client, upload, habit)
            status, reply, is_whole = _receive(client, habit, dice)
    except OSError as error:
        return "timed out" if isinstance(error, TimeoutError) else "cut"
    if status != 200:
        return json.loads(reply)["reason"] if is_whole else "cut"
    expected = digest(upload) + body(size)
    if is_whole:
        return "ok" if reply == expected else "damaged"
    return "cut" if expected.startswith(reply) else "damaged"


def _send(client, upload, habit):
    step = len(upload) // (5 if habit == "slow sender" else 1) + 1
    for at in range(0, len(upload), step):
        time.sleep(0.1 * (habit == "slow sender"))
        client.sendall(upload[at : at + step])
    if habit == "half-closes":
        client.shutdown(socket.SHUT_WR)


def _receive(client, habit, dice):
    """The status, the body so far, and whether the reply looked whole."""
    parser, status, reply = h11.Connection(h11.CLIENT), 0, bytearray()
    parser.send(h11.Request(method="PUT", target="/", headers=[("Host", "localhost")]))
    try:
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                parser.receive_data(client.recv(64 << 10))
                time.sleep(0.01 * (habit == "slow reader"))
            elif isinstance(event, h11.Data):
                reply += event.data
            else:
                status = event.status_code
                if habit == "pausing reader":
                    time.sleep(dice.uniform(0, LONGEST_PAUSE))
                elif habit == "half-closes late":
                    client.shutdown(socket.SHUT_WR)
    except (ConnectionError, h11.RemoteProtocolError):
        return status, reply, False
    return status, reply, True
