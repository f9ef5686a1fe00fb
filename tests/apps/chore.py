"""A program for `command`. Its argument names the function to run."""

import os
import signal
import socket
import subprocess
import sys
import time

from scratch import note, path, wait_at


def notify(message):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.sendto(message.encode(), os.environ["NOTIFY_SOCKET"].replace("@", "\0", 1))


def idle():
    print("an unflushed line")
    note("started")
    notify("STATUS=idle\nREADY=1")
    time.sleep(600)


def with_helpers():
    """One is its child. The other has left its session, cleared its environment, and been orphaned."""
    note("helpers", subprocess.Popen(["sleep", "600"]).pid)
    detach = "env -i setsid sleep 600 >/dev/null & echo $!"
    note("helpers", int(subprocess.check_output(["sh", "-c", detach])))
    idle()


def finishes_its_job():
    def finish(number, _):
        note("signals", signal.Signals(number).name)
        wait_at("finish")
        sys.exit()

    signal.signal(signal.SIGUSR1, finish)
    with_helpers()


def stubborn():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with_helpers()


def stuck_in_parent():
    time.sleep(600)  # the parent's line


def stuck_in_child():
    note("child")
    time.sleep(600)  # the child's line


def hangs():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if not os.fork():
        stuck_in_child()
    note("watchdog", os.environ.get("WATCHDOG_USEC"))
    notify("READY=1")
    while not path("hang").exists():
        notify("WATCHDOG=1")
        time.sleep(0.05)
    path("hang").unlink()
    stuck_in_parent()


def grows():
    notify("READY=1")
    wait_at("grow")
    path("grow.gate").unlink()
    held = b"x" * (150 << 20)
    time.sleep(len(held))


globals()[sys.argv[1]]()
