"""A template: import what many workers need, once, and then fork them.

A base template imports the runtime and the `preload` libraries. It can fork other templates, which
import more. None holds a thread, a loop or a connection, since those would not survive a fork.
The front sends one JSON request at a time, and gets one JSON reply.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import signal
import socket
import sys
import time
import traceback
from typing import NoReturn

from app_protos import tracing
from app_protos.errors import shorten
from app_protos.link_pb2 import Assignment
from app_protos.process import marks
from app_worker.app import App
from app_worker.runtime import patches
from app_worker.runtime.boot import fork_safety, immortals, minder, template_heap, worker_main
from app_worker.runtime.boot.control import Message, receive
from app_worker.runtime.loading.app_loading import AppLoadError, describe_failure
from app_worker.runtime.patches import stack_dumps, tagged_output
from app_worker.runtime.patches.imports import (
    env_reads,
    framework_imports,
    framework_survey,
    pinning,
    sharing,
)
from app_worker.runtime.patches.imports.own_files import RUNTIME
from app_worker.runtime.patches.imports.pin_index import is_pinned
from app_worker.runtime.routes import route_readers
from app_worker.threads import forks

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


class ForkServer:
    """Serves the front's requests. A fork that becomes another template reuses its copy of this object."""

    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._base: Message = {}  # what the base template was told
        self._libraries: dict[str, object] = {}  # each file's status when it was imported
        self._preloaded: App | None = None
        self._traced = False

    def serve(self) -> None:
        """Import what the first message asks for, then answer requests until the front dies.

        If an import fails, this reports the error and returns. A fork may be told to be a worker instead.
        """
        setup, fds = receive(self._control)
        if setup.get("do") == "work":
            _reseed()
            worker_main.run(self._control, fds[0], self._base["loop"], self._preloaded)
        reads: set[str] = set()
        reply: Message = {}
        pid = os.getpid()
        try:
            if not self._base:
                self._base = setup
                _warm_up()
                if setup["is_shared"]:  # otherwise this would only make a recovery a quarter slower
                    immortals.immortalize()
                with env_reads.recording(reads.add):
                    self._traced = tracing.wanted()
                    _import_libraries(setup, fds)
            elif "frameworks" in setup:
                self._import_frameworks(setup["frameworks"], reply)
                immortals.immortalize()
            else:
                self._preloaded = _import_app(setup, *fds)
        except BaseException as error:
            forks.exit_if_forked(pid, error)
            reply["error"] = shorten(describe_failure(error), 16_000)
        forks.exit_if_forked(pid, None)
        self._libraries = _library_stamps() | self._libraries
        template_heap.freeze()
        if not self._preloaded:
            gc.enable()
        sys.stdout.flush()
        with contextlib.suppress(ConnectionError, EOFError):
            self._control.send(json.dumps(reply | {"reads": list(reads)}).encode())
            while not reply.get("error"):
                self._control.send(json.dumps(self._answer(*receive(self._control))).encode())

    def _import_frameworks(self, names: list[str], reply: Message) -> None:
        gc.disable()  # as script.py does
        before = fork_safety.Baseline.now()
        with framework_imports.importing_frameworks():
            for name in names:
                reply["last"] = name
                framework_imports.import_framework(name)
                if what := fork_safety.hazard_from_library(before):
                    raise AppLoadError(f"importing it leaves {what}")
            # Before the frameworks leave sys.modules.
            self._libraries = _library_stamps() | self._libraries

    def _answer(self, request: Message, fds: list[int]) -> Message:
        if request["do"] == "fork":
            return {"pid": self._fork(request["mark"], fds)}
        if request["do"] == "survey":
            survey = request["module"], request["directory"], self._traced
            found = framework_survey.frameworks_of(*survey) if framework_imports.is_possible() else ()
            return {"frameworks": list(found)}
        return {"stale": any(sharing.stamp(path) != stamp for path, stamp in self._libraries.items())}

    def _fork(self, mark: int, fds: list[int]) -> int:
        """Fork twice, so that the new process becomes the child of the front, which is a subreaper.

        The front then sees it exit, and losing this template does it no harm. Returns 0 if a fork failed.
        """
        reader, writer = os.pipe()
        minder_fds = fds[3:]  # a socket, if the front is no subreaper
        with contextlib.suppress(OSError):
            while minder_fds and os.waitpid(-1, os.WNOHANG)[0]:  # earlier minders
                pass
        with contextlib.suppress(OSError):
            if (middle := os.fork()) == 0:
                try:
                    middle = os.getpid()
                    if (child := os.fork()) == 0:
                        for fd in (reader, writer, *minder_fds):
                            os.close(fd)
                        self._become(middle, middle if minder_fds else self._base["front"], mark, *fds[:3])
                    os.write(writer, str(child).encode())
                    if minder_fds:
                        minder.run(child, *minder_fds)
                finally:
                    os._exit(0)
            if not minder_fds:
                os.waitpid(middle, 0)
        for fd in (writer, *fds):
            os.close(fd)
        with open(reader, "rb", buffering=0) as pipe:
            return int(pipe.read(32) or 0)

    def _become(self, middle: int, parent: int, mark: int, pipe: int, dump: int, channel: int) -> NoReturn:
        """Set a new fork apart from this template, and serve its own control socket.

        `middle` is the process that forked this one, and `parent` the one that it must end up a child of.
        """
        pid = os.getpid()
        try:
            self._control.close()
            self._control = socket.socket(fileno=channel)
            marks.set_mark(mark)
            os.setsid()
            os.dup2(pipe, 1)
            os.dup2(pipe, 2)
            os.close(pipe)
            while os.getppid() == middle != parent:
                time.sleep(0.0002)
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != parent:
                os._exit(1)
            stack_dumps.report_to(dump)
            fork_safety.reopen_files()
            self.serve()
        except BaseException as error:
            forks.exit_if_forked(pid, error)
            traceback.print_exc()
        finally:
            os._exit(1)


def _import_libraries(setup: Message, fds: list[int]) -> None:
    if setup["directory"]:
        pinning.use(*fds)
        sys.path.insert(0, setup["directory"])
    before = fork_safety.Baseline.now()
    with pinning.starting(setup["pinned"]):
        for module in setup["preload"]:
            try:
                importlib.import_module(module)
            except Exception as error:
                raise AppLoadError(f"preload: {module} failed to import\n{describe_failure(error)}") from None
            if what := fork_safety.hazard_from_library(before):
                raise AppLoadError(
                    f"preload: importing {module} leaves {what}, which is unsafe to fork; take it out"
                )
    if setup["preload"]:
        framework_imports.warm_up_pydantic()


def _warm_up() -> None:
    """Do here, once, the imports that every worker would otherwise do for itself."""
    patches.count_foreign_work()
    os.register_at_fork(after_in_child=stack_dumps.stop_reporting)
    # This module copies the whole environment. Imported later, it would make each library that uses it seem
    # to read every variable.
    importlib.import_module("wsgiref.handlers")
    for module in ("concurrent.futures.thread", "encodings.idna", "encodings.latin_1", "linecache"):
        importlib.import_module(module)


def _import_app(setup: Message, code_fd: int) -> App:
    assignment = Assignment.FromString(bytes.fromhex(setup["assignment"]))
    pinning.use(code_fd)
    before = fork_safety.Baseline.now()
    tagged_output.capture()
    with pinning.starting(setup["pinned"]), sharing.loading_app(setup["pinned"]):
        app = worker_main.load(assignment, setup["directory"], None)
        route_readers.import_django_urls()
    if what := fork_safety.hazard_from_app(before):
        raise AppLoadError(
            f"preload_app: importing {assignment.app} leaves {what}, which is unsafe to fork. "
            "Move it to the app's lifespan, or turn preload_app off."
        )
    return app


def _library_stamps() -> dict[str, object]:
    """Stamp the loaded libraries' files and the package folders. If one changes, the template is stale."""
    folders = [path for path in sys.path if path.endswith("-packages")]
    # Avoid getattr, which would make a lazy module import itself.
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    modules = [
        path
        for path in files
        if isinstance(path, str) and not is_pinned(path) and not path.startswith(RUNTIME)
    ]
    return {path: sharing.stamp(path) for path in modules + folders}


def _reseed() -> None:
    """Reseed numpy, or every worker would draw the same numbers. Python does this itself for `random`."""
    if numpy_random := sharing.find_module("numpy.random"):
        numpy_random.seed()
