"""End a child that the app forked, as soon as it leaves the app's code and comes back into ours.

Otherwise it would go on as a second worker on the same link, or wait for ever as a pool's thread.
"""

import contextlib
import os
import sys
import traceback


def exit_if_forked(pid: int, error: BaseException | None) -> None:
    """Exit if this is a fork of `pid`, the process that called the app's code.

    The exit code and the output are those of a script that raised `error`, or that returned if it is None.
    """
    if os.getpid() == pid:
        return
    code = error.code if isinstance(error, SystemExit) else 1 if error else 0
    with contextlib.suppress(Exception):
        if error and not isinstance(error, SystemExit):
            traceback.print_exception(error)
        elif not isinstance(code, int | None):
            print(code, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code & 0xFF if isinstance(code, int) else int(code is not None))
