"""Start the supervisor, and each peer in its best ordinary set-up. All listen on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.load import fetch

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
HEAVY = ["pandas", "sqlalchemy", "boto3"]
GRPC_PEER = [sys.executable, "-m", "benchmarks.apps.grpc_peer"]


@dataclass
class Stack:
    """Its apps are named app0, app1 and so on. Stopping it stops all that it started."""

    folder: Path
    closing: contextlib.ExitStack
    processes: list[psutil.Process]
    grpc: int
    http: int
    metrics: int

    def start(self, *command: object, env: dict[str, str] | None = None, cwd: Path = ROOT) -> None:
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        with open(self.folder / "log", "ab") as log:
            process = subprocess.Popen(
                list(map(str, command)), cwd=cwd, env=inherited | (env or {}), stdout=log, stderr=log
            )
        self.closing.callback(process.wait)
        self.processes.append(psutil.Process(process.pid))

    def family(self) -> list[psutil.Process]:
        return [one for process in self.processes for one in (process, *process.children(recursive=True))]

    def command(self, *arguments: str) -> bytes:
        return subprocess.check_output([BIN / "supervisor", *arguments, "--apps", self.folder / "apps.toml"])

    def wait_for(self, condition: Callable[[], object]) -> None:
        give_up = time.monotonic() + 120
        while True:
            with contextlib.suppress(OSError):
                if condition():
                    return
            dead = any(process.status() == psutil.STATUS_ZOMBIE for process in self.processes)
            if dead or time.monotonic() > give_up:
                raise RuntimeError(f"it did not come up:\n{(self.folder / 'log').read_text()[-3000:]}")
            time.sleep(0.02)


@contextlib.contextmanager
def empty() -> Iterator[Stack]:
    with contextlib.ExitStack() as taken:
        ports = [
            taken.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3)
        ]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as closing:
        stack = Stack(Path(folder), closing, [], *ports)
        try:
            yield stack
        finally:
            for process in stack.family():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def listens(address: int | Path) -> bool:
    with socket.socket(socket.AF_INET if isinstance(address, int) else socket.AF_UNIX) as probe:
        return probe.connect_ex(("127.0.0.1", address) if isinstance(address, int) else str(address)) == 0


def _libraries(heavy: bool) -> dict[str, str]:
    return {"LIBRARIES": " ".join(HEAVY) if heavy else ""}


@contextlib.contextmanager
def supervisor(
    module: str = "ours", apps: int = 1, heavy: bool = False, server: str = "", settings: str = ""
) -> Iterator[Stack]:
    """With default settings, but for those given. Each app has an `env` of its own."""
    with empty() as stack:
        libraries = f"preload = {json.dumps(HEAVY)}" if heavy else ""
        defaults = f'directory = {json.dumps(str(ROOT))}\napp = "benchmarks.apps.{module}:app"'
        tables = [f'[apps.app{number}]\nenv = {{ TENANT = "{number}" }}' for number in range(apps)]
        serve(stack, server, "\n".join([defaults, settings, libraries]), tables, _libraries(heavy))
        yield stack


def serve(
    stack: Stack, server: str, defaults: str, apps: list[str], env: dict[str, str] | None = None
) -> None:
    """Start the supervisor with these parts of apps.toml, and wait for its apps."""
    ports = [f'{key} = "127.0.0.1:{getattr(stack, key)}"' for key in ("grpc", "http", "metrics")]
    (file := stack.folder / "apps.toml").write_text(
        "\n".join(["[server]", *ports, server, "[defaults]", defaults, *apps])
    )
    command = [BIN / "supervisor", "serve", "--apps", file, "--state-dir", stack.folder / ".supervisor"]
    stack.start(*command, env=(env or {}) | {"TMPDIR": str(stack.folder)})
    stack.wait_for(lambda: fetch(stack.metrics, "GET", "/startupz"))


def haproxy(stack: Stack, port: int, sockets: Sequence[Path], protocol: str, pem: Path | None = None) -> None:
    """An app is chosen by the header `app`, which is cheaper than by a path that must be rewritten."""
    lines = ["global", "maxconn 9000", "nbthread 1", "defaults", "mode http", "http-reuse always"]
    lines += [f"timeout {kind} 5m" for kind in ("connect", "client", "server")]
    speaks = f"ssl crt {pem} alpn h2" if pem else protocol
    lines += ["frontend door", f"bind 127.0.0.1:{port} {speaks}", "use_backend %[req.hdr(app)]"]
    lines += ["default_backend app0"]
    for number, path in enumerate(sockets):
        lines += [f"backend app{number}", f"server one {path} {protocol}"]
    (stack.folder / "haproxy.cfg").write_text("\n".join(lines) + "\n")
    stack.start("haproxy", "-f", stack.folder / "haproxy.cfg")
    stack.wait_for(lambda: listens(port) and all(map(listens, sockets)))


@contextlib.contextmanager
def haproxy_grpc(apps: int = 1, threads: int = 0, pem: Path | None = None) -> Iterator[Stack]:
    with empty() as stack:
        sockets = [stack.folder / f"app{number}" for number in range(apps)]
        for path in sockets:
            stack.start(*GRPC_PEER, f"unix:{path}", *[threads] * bool(threads))
        haproxy(stack, stack.grpc, sockets, "proto h2", pem)
        yield stack


@contextlib.contextmanager
def haproxy_http(apps: int = 1) -> Iterator[Stack]:
    with empty() as stack:
        sockets = [stack.folder / f"app{number}" for number in range(apps)]
        for path in sockets:
            options = ["--no-access-log", "--no-proxy-headers", "--no-server-header", "--loop", "uvloop"]
            options += ["--timeout-keep-alive", "300"]
            stack.start(BIN / "uvicorn", "benchmarks.apps.routes:app", "--uds", path, *options)
        haproxy(stack, stack.http, sockets, "")
        yield stack


@contextlib.contextmanager
def gunicorn(*options: str, heavy: bool = False) -> Iterator[Stack]:
    with empty() as stack:
        command = [BIN / "gunicorn", "--preload", "--bind", f"127.0.0.1:{stack.http}", *options]
        stack.start(
            *command, "benchmarks.apps.wsgi_peer:app", env=_libraries(heavy) | {"HOME": str(stack.folder)}
        )
        stack.wait_for(lambda: listens(stack.http))
        yield stack


@contextlib.contextmanager
def supervisord(apps: int = 1, heavy: bool = False) -> Iterator[Stack]:
    """One grpc.aio process for each app, on the socket `folder/APP`."""
    with empty() as stack:
        lines = ["[supervisord]", "nodaemon=true", f"minfds={1024 + 8 * apps}", f"childlogdir={stack.folder}"]
        lines += [f"logfile={stack.folder}/supervisord.log", f"pidfile={stack.folder}/pid"]
        sockets = [stack.folder / f"app{number}" for number in range(apps)]
        for path in sockets:
            lines += [f"[program:{path.name}]", f"command={' '.join(GRPC_PEER)} unix:{path}"]
            lines += ["autorestart=true", "startsecs=0", f"environment=TENANT={path.name}"]
        (stack.folder / "supervisord.conf").write_text("\n".join(lines))
        stack.start(BIN / "supervisord", "-c", stack.folder / "supervisord.conf", env=_libraries(heavy))
        stack.wait_for(lambda: all(path.exists() for path in sockets) and all(map(listens, sockets)))
        yield stack
