"""The chaos run's commands and jobs: `python -m chaotic_program NAME command|job`.

It holds a file lock, and so does a child that it leaves behind. So an overlap or an orphan shows in the next.
"""

import fcntl
import os
import random
import signal
import socket
import sys
import time

from scratch import note, path

name, kind = sys.argv[1:]
stops = []
signal.signal(signal.SIGTERM, lambda *_: stops.append(True))
lock = path(f"{name}.lock").open("w")
try:
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
except BlockingIOError:
    note("programs", f"{name} overlapped {os.getpid()} {time.time()}")


def say(event):
    note("programs", f"{name} {event} {os.getpid()} {time.time()}")


def notify(message):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        address = os.environ["NOTIFY_SOCKET"]
        systemd.sendto(message, f"\0{address[1:]}" if address[0] == "@" else address)


say("began")
if not os.fork():
    os.setsid()
    say("child")
    time.sleep(600)
    os._exit(0)
if kind == "job":
    time.sleep(random.uniform(0, 1.5))
else:
    notify(b"READY=1")
    while not stops:
        notify(b"WATCHDOG=1")
        time.sleep(0.2)  # one task, which a stop lets it finish
say("finished")
sys.exit(kind == "job" and random.random() < 0.2)
