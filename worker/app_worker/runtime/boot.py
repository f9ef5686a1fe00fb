"""The script that a template starts with, on whichever interpreter an app chose.

It must get far enough on any Python 3 to say what that interpreter lacks.
"""

import gc
import importlib.util
import json
import os
import re
import socket
import sys

# The link takes either grpcio or h2.
NEEDS = [("grpc", "grpcio", (1, 62)), ("google.protobuf", "protobuf", (4, 25))]


def _lacks() -> str:
    if sys.version_info < (3, 11):  # noqa: UP036
        return f"{sys.executable} is Python {sys.version.split()[0]}; an app needs 3.11 or later"
    problems, wanted = [], []
    for module, package, oldest in NEEDS[1:] if importlib.util.find_spec("h2") else NEEDS:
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


if __name__ == "__main__":
    gc.disable()  # until the fork: each hole that it left in a shared page would have workers copy that page
    # The folder above holds only app_worker and app_protos, so nothing else of the supervisor's leaks in.
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [os.path.dirname(os.path.dirname(here)), *(path for path in sys.path if path != here)]
    control = socket.socket(fileno=int(sys.argv.pop()))
    control.set_inheritable(False)
    if problem := _lacks():
        control.send(json.dumps({"error": problem}).encode())
    else:
        importlib.import_module("app_worker.runtime.template").serve(control)
