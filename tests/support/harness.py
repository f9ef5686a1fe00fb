"""Run a real supervisor, and talk to it as its users do."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from collections import Counter
from concurrent.futures import Future
from pathlib import Path

import grpc
import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from app_protos import admin_pb2
from app_protos.gateway_pb2 import CallRequest, CallResponse
from app_protos.payloads import encode
from app_protos.report_pb2 import Incident
from app_supervisor import CallError, Client
from app_supervisor.host import folders
from app_supervisor.reporting.plain import plain

ROOT = Path(__file__).parents[2]
APPS = ROOT / "tests/apps"
SUPERVISOR = str(Path(sys.executable).with_name("supervisor"))
ANY_PORTS = 'grpc = "127.0.0.1:0"\nhttp = "127.0.0.1:0"\nmetrics = "127.0.0.1:0"\n'
# Below those that the kernel hands out, so that nobody gets one before its server has bound it. Each of
# pytest's processes starts in a place of its own.
_PORTS = iter(range(12_000 + os.getpid() % 97 * 200, 32_768))


def eventually(condition, timeout=40):
    """The first true value. The timeout only ends a test that has failed."""
    give_up = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < give_up, f"never came true: {condition.__code__}"
        time.sleep(0.02)
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def background(func, *args, **kwargs):
    future = Future()

    def run():
        try:
            future.set_result(func(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def failure(func, *args, **kwargs):
    try:
        result = func(*args, **kwargs)
    except CallError as error:
        return error
    raise AssertionError(f"expected a CallError, and got {result!r}")


def run(*arguments, **options):
    command = [SUPERVISOR, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def http_client(address, verify=False, **options):
    """For an address as `status` shows it."""
    path = address.removeprefix("unix:") if address.startswith("unix:") else None
    url = "http://localhost" if path else address if "://" in address else f"http://{address}"
    transport = httpx.HTTPTransport(uds=path, verify=verify, **options)
    return httpx.Client(base_url=url, transport=transport, timeout=60, trust_env=False)


def altered_front(name):
    """The command that serves through one of the scripts in `fronts/`."""
    return [sys.executable, str(ROOT / f"tests/support/fronts/{name}.py"), "serve"]


def free_port():
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def free_address():
    return f"127.0.0.1:{free_port()}"


class Supervisor:
    def __init__(self, folder, apps, server="", env=None, ports=ANY_PORTS, directory=APPS):
        self.folder = folder
        self.file = folder / "apps.toml"
        self.env = {**os.environ, "SCRATCH": str(folder), **(env or {})}
        self.process = None
        self.may_log_front_stacks = False
        self._head = f'[server]\n{ports}{server}\n[defaults]\ndirectory = "{directory}"\n'
        self._closing = contextlib.ExitStack()
        self.write(apps)

    def write(self, apps):
        (draft := self.folder / "draft").write_text(self._head + textwrap.dedent(apps))
        draft.replace(self.file)

    def start(self, *arguments, command=(SUPERVISOR, "serve"), wait=True, **options):
        with open(self.folder / "log", "ab") as log:
            options = {"stdout": log, "stderr": log, "stdin": subprocess.DEVNULL} | options
            self.process = subprocess.Popen(
                [*command, "--apps", self.file, *arguments], env=self.env, **options
            )
        address = eventually(self._admin_address)
        self._admin = self._closing.enter_context(grpc.insecure_channel(address))
        self.listeners = self.status()["listeners"]
        self.client = self._closing.enter_context(Client(self.listeners["grpc"]))
        self._door = self._closing.enter_context(grpc.insecure_channel(self.listeners["grpc"]))
        self.call, self.stream = self.client.call, self.client.stream
        self.http, self.probes = (
            self._closing.enter_context(http_client(self.listeners[key])) for key in ("http", "metrics")
        )
        if wait:
            eventually(lambda: all(app["state"] != "starting" for app in self.status()["apps"]), 120)
        return self

    @property
    def front(self):
        """The newest front's process. `process` is the parent, which `serve` started: send signals there."""
        return eventually(self.fronts)[-1]

    def fronts(self):
        """Oldest first."""
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if "SUPERVISOR_ROLE" in process.environ() and process.parent() not in found:
                    found.append(process)
        return sorted(found, key=psutil.Process.create_time)

    def kill_children(self, but):
        """Templates and spares, and any worker that is not named."""
        for child in self.front.children():
            with contextlib.suppress(psutil.NoSuchProcess):  # a spare goes with its template
                if child.pid not in but:
                    child.kill()

    def upgrade(self):
        return self.admin("Upgrade", response=admin_pb2.UpgradeResponse)

    def _admin_address(self):
        assert self.process.poll() is None, self.log()
        for state in [self.folder / ".supervisor", *self.folder.glob("state*")]:
            if (state / "admin.sock").exists():
                address = folders.admin_address(str(state))
                channel = grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])
                with channel, contextlib.suppress(grpc.RpcError):
                    channel.unary_unary("/app_supervisor.v1.Admin/ListApps")(b"", timeout=10)
                    return address

    def stop(self, drain=2):
        """Calls in flight get `drain` seconds to end."""
        self._closing.close()
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                return self.process.wait(drain)
            self.process.send_signal(signal.SIGINT)  # and don't drain
            try:
                self.process.wait(30)
            finally:
                self.process.kill()

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def admin(self, rpc, request=b"", response=admin_pb2.AppStatus):
        method = self._admin.unary_unary(f"/app_supervisor.v1.Admin/{rpc}", None, response.FromString)
        return plain(method(request and request.SerializeToString(), timeout=120))

    def status(self):
        return self.admin("ListApps", response=admin_pb2.ListAppsResponse)

    def app(self, name):
        return next(app for app in self.status()["apps"] if app["name"] == name)

    def begin(self, app, handler, request=None, key=""):
        """A call that the test can cancel, from a stock gRPC stub."""
        stub = self._door.unary_unary("/app_supervisor.v1.Gateway/Call", None, CallResponse.FromString)
        return stub.future(
            CallRequest(app=app, handler=handler, payload=encode(request), key=key).SerializeToString()
        )

    def strand(self, count=2, handler="plain_wait", request="stuck", key=""):
        """Give up calls to the app `one`, each once its thread waits at the gate `stuck`."""
        for _ in range(count):
            before = len(self.notes("stuck"))
            call = self.begin("one", handler, request, key)
            self.noted("stuck", before + 1)
            call.cancel()
        eventually(lambda: self.app("one")["stranded"] >= count or self.app("one")["restarts"])

    def restart(self, name, force=False):
        return self.admin("RestartApp", admin_pb2.AppRequest(app=name, force=force))

    def replaced(self, name, pid):
        """Waits for another worker to serve, and returns the app's status."""
        return eventually(lambda: (app := self.app(name))["pid"] not in (pid, None) and app)

    def cli(self, *arguments, **options):
        return run(*arguments, "--apps", self.file, env=self.env, **options)

    def json(self, *arguments):
        result = self.cli(*arguments, "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def incidents(self, name=""):
        """Newest first."""
        method = self._admin.unary_stream("/app_supervisor.v1.Admin/ListIncidents", None, Incident.FromString)
        return plain(list(method(admin_pb2.AppRequest(app=name).SerializeToString(), timeout=120)))

    def incident(self, name):
        def filed():
            try:
                return self.incidents(name)
            except grpc.RpcError as error:
                # A front that was just killed may have had this call, or the next may not know of that yet.
                if name != "(front)" or error.code().name not in ("UNAVAILABLE", "NOT_FOUND"):
                    raise

        return eventually(filed)[0]

    def metric(self, name, **labels):
        """The sum of the samples that have these labels, or None if there are none."""
        families = text_string_to_metric_families(self.probes.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        values = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
        return sum(values) if values else None

    # Test apps note what they do, and wait on gates, through files.

    def notes(self, name):
        path = self.folder / f"{name}.notes"
        return path.read_text().splitlines() if path.exists() else []

    def noted(self, name, count=1):
        return eventually(lambda: len(notes := self.notes(name)) >= count and notes)

    def open_gate(self, name):
        (self.folder / f"{name}.gate").touch()

    @contextlib.contextmanager
    def load(self, app, handler="echo", request=1, same_pid=True, callers=2, pause=0.003):
        """Call an app throughout the block. No call may fail."""
        outcomes, stop, pid = Counter(), threading.Event(), self.app(app)["pid"]

        def keep_calling():
            while not stop.wait(pause):
                try:
                    self.call(app, handler, request, timeout=60)
                    outcomes["ok"] += 1
                except CallError as error:
                    outcomes[f"{error.reason}: {error}"] += 1

        loops = [background(keep_calling) for _ in range(callers)]
        try:
            eventually(lambda: outcomes)
            yield outcomes
        finally:
            stop.set()
            for loop in loops:
                loop.result()
        assert list(outcomes) == ["ok"], outcomes
        assert not same_pid or self.app(app)["pid"] == pid
