"""A template: import the runtime and the `preload` libraries once, then fork blank workers.

It never imports an app, and holds no thread, loop or channel, since none would survive a fork.
The front sends one JSON request at a time, and gets one JSON reply.
"""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from typing import Any, NoReturn

from app_protos import marks, tracing
from app_protos.errors import shorten
from app_protos.signals import DUMP_ALL_THREADS, DUMP_ONE_THREAD
from app_worker.runtime import main
from app_worker.runtime.loading import StartError, describe_failure, module_files
from app_worker.threads import hooks

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def serve(control: socket.socket) -> None:
    setup = json.loads(control.recv(1 << 20))
    try:
        _warm_up()
        _preload(setup["preload"], setup["directory"])
    except BaseException as error:
        control.send(json.dumps({"error": shorten(describe_failure(error), 16_000)}).encode())
        return
    files = _files_in_use()
    gc.freeze()  # or each worker's collector would write to, and so copy, every shared page
    with contextlib.suppress(ConnectionError):
        control.send(b"{}")
        while (received := socket.recv_fds(control, 4096, 3))[0]:
            request, fds = json.loads(received[0]), received[1]
            if fds:
                reply: dict[str, Any] = {"pid": _fork(control, setup, request, fds)}
            else:
                reply = {"stale": any(_stamp(path) != stamp for path, stamp in files.items())}
            control.send(json.dumps(reply).encode())
    # The front was killed. The kernel takes the workers, but not what they started.
    marks.kill(range(*setup["marks"]))


def _warm_up() -> None:
    """Do here, once, the imports that every worker would otherwise do for itself."""
    hooks.install()
    for module in ("concurrent.futures.thread", "encodings.idna", "encodings.latin_1", "linecache"):
        importlib.import_module(module)
    with contextlib.suppress(ImportError):
        from pydantic import BaseModel, TypeAdapter

        class Sample(BaseModel):
            values: dict[str, list[float]]

        TypeAdapter(list[Sample])
    if tracing.wanted():
        with contextlib.suppress(ImportError):
            importlib.import_module("opentelemetry.sdk.trace.export")
            importlib.import_module("opentelemetry.exporter.otlp.proto.http.trace_exporter")


def _preload(modules: list[str], directory: str) -> None:
    if directory:
        sys.path.insert(0, directory)
    sockets = _count_sockets()
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            raise StartError(f"preload: {module} failed to import\n{describe_failure(error)}") from None
        if threading.active_count() > 1 or _count_sockets() > sockets:
            what = "a thread running" if threading.active_count() > 1 else "a socket open"
            raise StartError(
                f"preload: importing {module} leaves {what}, which is unsafe to fork; take it out"
            )


def _count_sockets() -> int:
    count = 0
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            count += os.readlink(f"/proc/self/fd/{fd}").startswith("socket:")
    return count


def _files_in_use() -> dict[str, object]:
    """What a new template would load differently if it changed: modules, and installed packages."""
    folders = [path for path in sys.path if path.endswith("-packages")]
    return {path: _stamp(path) for path in module_files() + folders}


def _stamp(path: str) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


def _fork(control: socket.socket, setup: dict[str, Any], request: dict[str, Any], fds: list[int]) -> int:
    """Fork twice, so that the worker becomes the child of the front, which is a subreaper.

    The front then sees it exit, and losing this template does it no harm. Returns 0 if a fork failed.
    """
    reader, writer = os.pipe()
    with contextlib.suppress(OSError):
        if (middle := os.fork()) == 0:
            try:
                middle = os.getpid()
                if (worker := os.fork()) == 0:
                    control.close()
                    os.close(reader)
                    os.close(writer)
                    _become_worker(middle, setup, request, *fds)
                os.write(writer, str(worker).encode())
            finally:
                os._exit(0)
        os.waitpid(middle, 0)
    for fd in (writer, *fds):
        os.close(fd)
    with open(reader, "rb", buffering=0) as pipe:
        return int(pipe.read(32) or 0)


def _become_worker(
    middle: int, setup: dict[str, Any], request: dict[str, Any], output: int, slate: int, dump: int
) -> NoReturn:
    try:
        gc.enable()
        marks.set_mark(request["mark"])
        os.setsid()
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        os.set_inheritable(slate, False)
        os.set_inheritable(dump, False)
        while os.getppid() == middle:
            time.sleep(0.0002)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != setup["front"]:
            os._exit(1)
        # faulthandler needs neither the GIL nor ptrace rights.
        faulthandler.enable(dump)
        faulthandler.register(DUMP_ALL_THREADS, dump)
        faulthandler.register(DUMP_ONE_THREAD, dump, all_threads=False)
        os.register_at_fork(after_in_child=_disown)
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()  # or every worker would draw the template's numbers
        main.run(setup["link"], request["token"], slate)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _disown() -> None:
    """In a process that the app forked: its faults and signals are not the worker's."""
    faulthandler.disable()
    signal.set_wakeup_fd(-1)
