"""A job or a command, `python errand.py NAME`. It works until the gate NAME-N opens, for its Nth start.

The gate's text is its exit code. A file lock shows any overlap with another copy.
"""

import fcntl
import json
import os
import sys
import time

from scratch import note, path

name = sys.argv[1]
lock = path(f"{name}.lock").open("w")
try:
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
except BlockingIOError:
    note("overlaps", name)
about = {
    "pid": os.getpid(),
    "time": time.time(),
    "directory": os.getcwd(),
    "file": os.path.realpath(__file__),
}
note(name, json.dumps(about | {"env": {key: os.environ.get(key) for key in ("COLOUR", "SIZE", "SECRET")}}))
number = len(path(f"{name}.notes").read_text().splitlines())
print(f"run {number} of {name} is at work")
sys.stdout.flush()
while not (gate := path(f"{name}-{number}.gate")).exists():
    time.sleep(0.01)
note(f"{name}-ends", number)
sys.exit(int(gate.read_text() or 0))
