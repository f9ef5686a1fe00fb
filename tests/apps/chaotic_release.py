"""The one file of each release that the chaos run deploys. Its folder, `NUMBER-FLAW`, says how it behaves."""

import fcntl
import signal
import sys
import time
from pathlib import Path

from scratch import note, path

RELEASE = Path(__file__).resolve().parent.name
FLAW = RELEASE.partition("-")[2]


def app(environ, start_response):
    start_response("500 Broken" if FLAW == "route" else "200 OK", [])
    return [RELEASE.encode()]


def migrate():
    with path("migration.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            note("releases", f"overlapped {RELEASE}")
        note("releases", f"migrating {RELEASE}")
        time.sleep(0.3)
        if FLAW == "migration":
            sys.exit(1)
        note("releases", f"migrated {RELEASE}")


if __name__ != "__main__":
    note("releases", f"loaded {RELEASE}")
    assert FLAW != "import"
elif sys.argv[1] == "migrate":
    migrate()
else:
    note("followed", RELEASE)
    signal.pause()
