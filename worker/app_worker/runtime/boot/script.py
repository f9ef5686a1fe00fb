"""The script that a template starts with, on whichever interpreter an app chose.

It must get far enough on any Python 3 to say what that interpreter lacks.
"""

import contextlib
import gc
import importlib
import importlib.util
import json
import os
import shlex
import socket
import sys

_NGH2 = "ngh2>=0.3,<0.4"  # as in pyproject.toml


def _missing_requirement() -> str:
    """Import what a worker needs. If this interpreter lacks it, say how to install it."""
    version = "Python {}.{}".format(*sys.version_info)
    if sys.version_info < (3, 11):  # noqa: UP036
        return f"{sys.executable} is {version}; an app needs 3.11 or later"
    from app_protos.process import lent

    # The lent protobuf suits every version of Python, but ngh2 is compiled for one.
    for folders in ([str(lent.FOLDER)], sys.path):
        with contextlib.suppress(ImportError), lent.visible(folders):
            if importlib.import_module("ngh2").__version__.startswith("0.3."):
                importlib.import_module("app_protos.transport.http2_session")
                return ""
    python = shlex.quote(sys.executable)
    get_pip = "" if importlib.util.find_spec("pip") else f"{python} -m ensurepip && "
    return (
        f"this app's {version} differs from the supervisor's, so it needs an ngh2 of its own. "
        f"Run: {get_pip}{python} -m pip install '{_NGH2}'"
    )


def _start() -> None:
    # No collections until the fork. They would leave holes in shared pages, and a worker that filled a hole
    # would have to copy its page.
    gc.disable()
    if sys.modules.keys() & {"sitecustomize", "usercustomize"}:
        gc.freeze()  # what those made may be an app's own, so immortals.py must not find it
    # The folder above holds only app_worker and app_protos, so nothing else of the supervisor's leaks in.
    here = os.path.dirname(os.path.abspath(__file__))
    path = [here.rpartition("/app_worker/")[0], *(folder for folder in sys.path if folder != here)]
    # Put the standard library first while the runtime is imported, since PYTHONPATH may hold a module with
    # the name of a standard one.
    standard = os.path.dirname(os.__file__)
    sys.path[:] = [standard, os.path.join(standard, "lib-dynload"), *path]
    control = socket.socket(fileno=int(sys.argv.pop()))
    control.set_inheritable(False)
    if problem := _missing_requirement():
        control.send(json.dumps({"error": problem}).encode())
        return
    fork_server = importlib.import_module("app_worker.runtime.boot.fork_server")
    sys.path[:] = path
    fork_server.ForkServer(control).serve()


if __name__ == "__main__":
    _start()
elif __name__ == "__mp_main__":  # multiprocessing runs this script first in each child that it spawns
    importlib.import_module("app_worker.runtime.patches.imports.pinning").use_parents_file()
