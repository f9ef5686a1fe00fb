"""The script that a template starts with, on whichever interpreter an app chose.

It must get far enough on any Python 3 to say what that interpreter lacks.
"""

import gc
import importlib
import json
import os
import re
import socket
import sys

# Module, package and oldest version. grpcio is needed only where ngh2 is missing.
NEEDS = [("grpc", "grpcio", (1, 62)), ("google.protobuf", "protobuf", (4, 25))]


def _missing_requirements() -> str:
    """Say what this interpreter lacks and how to install it, or return ""."""
    if sys.version_info < (3, 11):  # noqa: UP036
        return f"{sys.executable} is Python {sys.version.split()[0]}; an app needs 3.11 or later"
    from app_protos.carrier import has_ngh2

    problems, wanted = [], []
    for module, package, oldest in NEEDS[1:] if has_ngh2() else NEEDS:
        try:
            version = importlib.import_module(module).__version__
            if tuple(map(int, re.findall(r"\d+", version)[:2])) >= oldest:
                continue
            problems.append(f"{package} {version} is too old")
        except ImportError:
            problems.append(f"{package} is missing")
        wanted.append(f"'{package}>={oldest[0]}.{oldest[1]}'")
    if not problems:
        return ""
    return f"{' and '.join(problems)}. Run: {sys.executable} -m pip install {' '.join(wanted)}"


def _start() -> None:
    # No collections until the fork. They would leave holes in shared pages, and a worker that filled a hole
    # would have to copy its page.
    gc.disable()
    # The folder above holds only app_worker and app_protos, so nothing else of the supervisor's leaks in.
    here = os.path.dirname(os.path.abspath(__file__))
    path = [os.path.dirname(os.path.dirname(here)), *(folder for folder in sys.path if folder != here)]
    # Put the standard library first while the runtime is imported, since PYTHONPATH may hold a module with
    # the name of a standard one.
    standard = os.path.dirname(os.__file__)
    sys.path[:] = [standard, os.path.join(standard, "lib-dynload"), *path]
    control = socket.socket(fileno=int(sys.argv.pop()))
    control.set_inheritable(False)
    if problem := _missing_requirements():
        control.send(json.dumps({"error": problem}).encode())
        return
    template = importlib.import_module("app_worker.runtime.template")
    sys.path[:] = path
    template.Template(control).serve()


if __name__ == "__main__":
    _start()
elif __name__ == "__mp_main__":  # multiprocessing runs this script first in each child that it spawns
    importlib.import_module("app_worker.runtime.pinning").use_parents_file()
