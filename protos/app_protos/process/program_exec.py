"""Turn this process into an app's program, by `exec`, so that nothing of ours stays in it.

`supervisor run` calls `become`. The front runs this file as a script, since it has threads and so can't
safely do these steps in a fork of its own. The script imports little, since every start pays for that.
"""

import ctypes
import errno
import marshal
import os
import pwd
import resource
import signal
import sys

_PR_SET_PDEATHSIG = 1


class CannotRunError(Exception):
    def __init__(self, message: str, exit_code: int = 126) -> None:
        super().__init__(message)
        self.exit_code = exit_code  # as a shell would give


def find(program: str, directory: str, search_path: str) -> str:
    """Return the file that a shell in `directory` would run, or raise CannotRunError."""
    folders = [""] if "/" in program else search_path.split(os.pathsep)
    paths = [os.path.join(directory, folder, program) for folder in folders]
    for path in paths:
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
    for path in filter(os.path.isfile, paths):
        raise CannotRunError(f"{os.path.normpath(path)} is not executable; see its mode and owner")
    if "/" in program:
        raise CannotRunError(f"there is no program {os.path.normpath(paths[0])}", 127)
    hint = f"; for the file in `directory`, write ./{program}" * os.path.isfile(f"{directory}/{program}")
    raise CannotRunError(f"there is no program {program} on the app's PATH, {search_path}{hint}", 127)


def become(
    words: list[str],
    directory: str,
    env: dict[str, str],
    user: str | None,
    nice: int | None,
    cpus: tuple[int, ...] | None,
    die_with: int = 0,
) -> None:
    """Run the program in place of this process, or raise CannotRunError. `die_with` is our parent's pid."""
    step = f"set nice = {nice}"
    try:
        if nice is not None:
            os.setpriority(os.PRIO_PROCESS, 0, nice)
        step = f"use the CPUs {cpus}"
        if cpus:
            os.sched_setaffinity(0, cpus)
        step = f"run as user {user}"
        if user and (account := pwd.getpwnam(user)).pw_uid != os.geteuid():
            os.initgroups(user, account.pw_gid)
            os.setgid(account.pw_gid)
            os.setuid(account.pw_uid)
        if die_with:  # only now, since a change of user clears it
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != die_with:
                os._exit(1)
        step = f"enter {directory}"
        os.chdir(directory)
    except OSError as error:
        raise CannotRunError(f"can't {step}: {error.strerror}") from None
    except KeyError:
        raise CannotRunError(f"there is no user {user!r}") from None
    path = find(words[0], directory, env["PATH"])
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, which `exec` would pass on
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(path, words, env)
    except OSError as error:
        hints = {
            errno.ENOENT: "the interpreter that it names is missing; see its #! line, and how that line ends",
            errno.ENOEXEC: "it is neither a program for this machine nor a script that starts with #!",
        }
        why = hints.get(error.errno or 0, error.strerror)
        raise CannotRunError(f"can't run {os.path.normpath(path)}: {why}") from None


def _become_for_front(request_fd: int, error_fd: int) -> None:
    """The front learns of success when `exec` closes `error_fd`."""
    with open(request_fd, "rb") as file:
        limits, request = marshal.load(file)
    os.set_inheritable(error_fd, False)
    # Undo whatever the supervisor's own starter left, as `nohup` and a shell's `&` do.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals():
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    for limit, value in limits.items():
        try:  # noqa: SIM105 (contextlib is slow to import)
            resource.setrlimit(limit, (value, resource.getrlimit(limit)[1]))
        except (ValueError, OSError):  # a hard limit forbids it
            pass
    try:
        become(**request)
    except CannotRunError as error:
        os.write(error_fd, os.fsencode(str(error))[:4000])
        sys.exit(error.exit_code)


if __name__ == "__main__":
    _become_for_front(*map(int, sys.argv[1:]))
