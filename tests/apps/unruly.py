"""Handlers that do to their process what a supervisor could trip over."""

import asyncio
import ctypes
import faulthandler
import mmap
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from scratch import path

from app_worker import App, run_in_process, run_in_thread

app = App()
kept = []


@app.handler
async def pid() -> int:
    return os.getpid()


def _fork(ending):
    if (child := os.fork()) == 0 and ending != "return":
        raise SystemExit(7) if ending == "exit" else ValueError("in the child")
    return child


@app.handler
async def fork(request: dict) -> int:
    """The exit code of a child that never calls os._exit."""
    where, ending = request["where"], request["ending"]
    if where == "loop":
        child = _fork("return" if ending == "await" else ending)
    elif where == "pool":
        child = await run_in_thread(_fork, ending)
    else:
        child = await asyncio.wrap_future(ThreadPoolExecutor(1).submit(_fork, ending))
    if not child and ending == "await":
        await asyncio.sleep(1000)
    return child and os.waitstatus_to_exitcode((await run_in_thread(os.waitpid, child, 0))[1])


@app.handler
async def use_tmp() -> str:
    with tempfile.NamedTemporaryFile() as file, multiprocessing.Manager() as manager:
        assert manager.list([await run_in_process(abs, -1)])[0] == 1
        return os.path.realpath(file.name)


@app.handler
def shell(script: str) -> str:
    return subprocess.check_output(["sh", "-c", script], text=True)


@app.handler
def start(command: list[str]) -> int:
    return subprocess.Popen(command, start_new_session=True).pid


@app.handler
def hoard(where: str):
    if where in ("memfd", "mapped"):
        fd = ctypes.CDLL(None).memfd_create(b"hoard", 0)
    else:
        fd, name = tempfile.mkstemp(dir="/dev/shm")
        os.unlink(name)
    for _ in range(100):
        os.write(fd, bytes(1 << 20))
    if where == "mapped":
        kept.append(mmap.mmap(fd, 0))
        kept[-1].find(b"x", 0)


@app.handler
def segfault(file: str):
    if file == "own":
        faulthandler.enable(path("crash.log").open("a"))
    elif file == "none":
        faulthandler.disable()
    else:
        faulthandler.enable()
    ctypes.string_at(0)


@app.handler
def burn_in_an_orphan(seconds: float):
    script = f"import time\nwhile time.process_time() < {seconds}: pass"
    subprocess.run(["sh", "-c", '"$0" -c "$1" &', sys.executable, script], stdout=subprocess.PIPE)
