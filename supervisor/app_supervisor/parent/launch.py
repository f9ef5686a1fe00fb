"""Turn the process that `serve` started into the parent."""

import ctypes
import os
import resource
import sys
from typing import NoReturn

from app_supervisor.parent import protocol

_PR_SET_CHILD_SUBREAPER = 36
_FIRST_ACTIVATED = 3
_RUN = "import sys; sys.path.append(sys.argv.pop(1)); from app_supervisor.parent.main import main; main()"


def become_parent(environment: dict[str, str]) -> NoReturn:
    """Become the parent by `exec`, which frees all that has been imported and keeps the pid."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # it keeps a descriptor for each app
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 20), most))
    for fd in range(3):  # or a kept descriptor could take the number of a closed standard stream
        if not os.path.exists(f"/proc/self/fd/{fd}"):
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    activated = protocol.name_descriptors(_take_activated(environment))
    packages = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    command = [sys.executable, "-S", "-P", "-c", _RUN, packages, *_own_command()]
    os.execve(sys.executable, command, environment | activated)


def _own_command() -> list[str]:
    """Return our command line, with symlinks unresolved so that an upgrade follows one that was swapped."""
    if sys.modules["__main__"].__spec__ is None and os.access(sys.argv[0], os.X_OK):
        return [os.path.abspath(sys.argv[0]), *sys.argv[1:]]
    return [sys.executable, *sys.orig_argv[1:]]


def _take_activated(environment: dict[str, str]) -> dict[str, int]:
    """The sockets that systemd has passed, as sd_listen_fds(3) describes."""
    pid, count, names = (environment.pop(f"LISTEN_{what}", "") for what in ("PID", "FDS", "FDNAMES"))
    if pid != str(os.getpid()):
        return {}
    given = dict(enumerate(names.split(":")))
    return {
        f"{protocol.SYSTEMD}{index} {given.get(index, '')}": _FIRST_ACTIVATED + index
        for index in range(int(count or 0))
    }
