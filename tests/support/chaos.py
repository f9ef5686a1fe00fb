"""Inject faults and operators' commands under load, then compare what ran with what callers were told.

    .venv/bin/python tests/support/chaos.py --faults 1000 --seed 1 [--fronts]

The seed fixes the sequence of faults and jobs. How they interleave is up to the machine.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import random
import resource
import signal
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import grpc
import psutil

from app_protos import admin_pb2
from app_supervisor import AsyncClient, CallError
from chaos_clients import LONGEST_PAUSE, body, fetch
from chaos_deploys import SHIPPED, Deploys
from chaos_programs import PROGRAMS, Programs
from harness import APPS, Supervisor, eventually

VICTIMS = ("a", "b", "c", "d", "stalling")
SICKLY = (
    "hang_timeout = 0.5\nstrand_timeout = 1\ndrain_timeout = 1\nmax_backoff = 0.2\nmax_memory = '80MiB'\n"
)
DID_NOT_RUN = {
    "unknown_app",
    "unknown_handler",
    "invalid_request",
    "too_large",
    "overloaded",
    "app_unavailable",
}
MAY_HAVE_RUN = {"deadline_exceeded", "worker_lost", "resource_exhausted", "interrupted", "cut"}
SLOWLY_CALLED = ("a", "b", "c", "d", "calm", "calm")
IN_HANDLERS = ("exit", "segfault", "block", "gil", "spin", "grow", "deaf", "stall")
FAULTS = (
    *IN_HANDLERS,
    "strands",
    "sigkill",
    "sigstop",
    "template",
    "broken",
    "failed deploy",
    "outage",
    "descriptors",
    "restart",
    "force",
    "stop",
    "reload",
)
FRONT_FAULTS = ("upgrade", "upgrade", "front killed")
SHARED_FAULTS = (*FRONT_FAULTS, "descriptors", "template")  # which can fail any app's deploy
AT_REST = ("ready", "scheduled")


@dataclass
class Told:
    app: str
    handler: str
    items: list = field(default_factory=list)
    answers: list = field(default_factory=list)  # "ok", or a reason
    from_supervisor: bool = True  # rather than from the client's own backstop
    lost_its_front: bool = False


def apps_file(revisions):
    extra = {
        "a": SICKLY + "threads = 3",
        "b": SICKLY + "threads = 3\nworkers = 2\nmax_offloads = 6\nmax_calls = 8",
        "c": SICKLY + "threads = 3\nexclusive = true",
        "calm": 'timeout = 1\ntimeouts = { "/" = 60 }',  # its readers pause for longer than `timeout`
        "stalling": "hang_timeout = 0.5",  # no other fault replaces its worker before a trial can
        "d": SICKLY + 'threads = 1\nworkers = "1-3"\nrecycle_after = 5\npreload_app = true',
    }
    return (
        PROGRAMS
        + SHIPPED
        + "".join(
            f'[apps.{name}]\napp = "release_{name}:app"\n{extra.get(name, "")}\n'
            f'env = {{ NAME = "{name}", REVISION = {revisions[name]} }}\n'
            for name in (*VICTIMS, "calm")
        )
    )


def release(folder, app, text="from chaotic import app"):
    (folder / f"release_{app}.py").write_text(text)


class Run:
    def __init__(self, supervisor, seed, fronts):
        """With `fronts`, the front too is upgraded and killed."""
        self._fronts = fronts
        self._in_flight = set()
        self._is_killing = False
        self._recoveries = 0  # fronts that were killed, and after which none has answered yet
        self.s = supervisor
        self.seed = seed
        self.told = {}
        self.programs = Programs(supervisor, seed)
        self.deploys = Deploys(supervisor, seed)
        self.faults = Counter()
        self._ids = itertools.count(10, 10)
        self._revisions = Counter()

    async def go(self, faults):
        dice, done, injected = random.Random(self.seed), asyncio.Event(), []
        async with AsyncClient(self.s.listeners["grpc"]) as self._client, asyncio.TaskGroup() as load:
            for app, number in itertools.product((*VICTIMS, "calm"), range(5)):
                load.create_task(self._keep_calling(app, random.Random(f"{self.seed}{app}{number}"), done))
            for number, app in enumerate(SLOWLY_CALLED):
                load.create_task(self._keep_calling_slowly(app, random.Random(f"{self.seed}:{number}"), done))
            load.create_task(self.programs.keep_troubling(done))
            load.create_task(self.deploys.keep_deploying(done))
            async with asyncio.TaskGroup() as trouble:
                for _ in range(faults):
                    await asyncio.sleep(dice.uniform(0, 0.4))
                    app = dice.choice(VICTIMS)
                    fault = dice.choice(("stall", "outage") if app == "stalling" else FAULTS)
                    if self._fronts and dice.random() < 0.25:
                        fault = dice.choice(FRONT_FAULTS)
                    if fault == "upgrade" and not self.faults[fault] % 3:
                        # Most upgrades are refused for a deploy, or failed by another fault. Not this one.
                        await asyncio.gather(*injected)
                        async with self.deploys.turn:
                            await self._inject(fault, app)
                    else:
                        injected.append(trouble.create_task(self._inject(fault, app)))
            done.set()

    async def _keep_calling(self, app, dice, done):
        while not done.is_set():
            handler, key = (
                dice.choice(["on_loop", "plain", "again", "stream"]),
                dice.choice(["", "", "k1", "k2"]),
            )
            timeout = 60 if app == "calm" else dice.choice([0.03, 5, 5, 5])
            await self._call(app, handler, key, dice.choice([0, 0, 0.01, 0.08]), timeout)
            await asyncio.sleep(0.01)

    async def _keep_calling_slowly(self, app, dice, done):
        with ThreadPoolExecutor(1) as thread:
            while not done.is_set():
                number, over_http = next(self._ids), dice.random() < 0.8
                told = self.told[number] = Told(app, "slowly", lost_its_front=self._is_killing)
                self._in_flight.add(number)
                if over_http:
                    fetching = thread.submit(fetch, self.s.listeners["http"], app, number, dice)
                    outcome = await asyncio.wrap_future(fetching)
                else:
                    outcome = await self._read_with_a_pause(app, number, dice)
                self._in_flight.remove(number)
                told.answers.append(outcome)
                told.from_supervisor = not (told.lost_its_front and outcome in ("cut", "connection_failed"))
                await asyncio.sleep(0.1)

    async def _read_with_a_pause(self, app, number, dice):
        job, reply = {"id": number, "key": "", "size": 6_000_000}, bytearray()
        try:
            async for item in self._client.stream(app, "bulk", job, timeout=60):
                await asyncio.sleep(0 if reply else dice.uniform(0, LONGEST_PAUSE))
                reply += item
        except CallError as error:
            return error.reason if body(job["size"]).startswith(reply) else "damaged"
        return "ok" if reply == body(job["size"]) else "damaged"

    async def _call(self, app, handler, key, seconds, timeout):
        job = {"id": next(self._ids), "key": key, "seconds": seconds}
        told = self.told[job["id"]] = Told(app, handler, lost_its_front=self._is_killing)
        self._in_flight.add(job["id"])
        # The client's clock runs while it waits for a front to accept, which can use up its backstop.
        waits_for_a_front = self._recoveries > 0
        try:
            async for item in self._client.stream(app, handler, job, key=key, timeout=timeout):
                told.items.append(item)
            told.answers.append("ok")
        except CallError as error:
            told.answers.append(error.reason)
            # The client's backstop is half a second, which a starved machine can use up.
            told.from_supervisor = bool(error.call_id) or (
                error.reason == "deadline_exceeded" and (timeout < 1 or waits_for_a_front)
            )
        self._in_flight.remove(job["id"])

    async def _kill_front(self):
        """Only calls that were made before their client could know may fail for it."""
        if self._is_killing:
            return
        self._is_killing = True
        try:
            for number in self._in_flight:
                self.told[number].lost_its_front = True
            self.programs.fronts_killed += 1
            (front := random.choice(self.s.fronts())).kill()
            while front.is_running():
                await asyncio.sleep(0.02)
            await asyncio.sleep(0.2)
        finally:
            self._is_killing = False
        self._recoveries += 1
        try:
            await asyncio.to_thread(self.s.status)
        finally:
            self._recoveries -= 1

    async def _inject(self, fault, app):
        self.faults[fault] += 1
        self.deploys.upgrades += fault == "upgrade"
        upset = self.deploys.upset() if fault in SHARED_FAULTS else contextlib.nullcontext()
        with (
            upset,
            contextlib.suppress(CallError, grpc.RpcError, psutil.NoSuchProcess, IndexError),
        ):  # no front
            if fault == "front killed":
                await self._kill_front()
            elif fault in IN_HANDLERS:
                await self._client.call(app, "fault", fault, timeout=1)
            elif fault == "strands":
                await asyncio.gather(*(self._call(app, "plain", key, 1000, 0.2) for key in ("", "", "k1")))
            elif fault == "broken":
                (marker := self.s.folder / f"{app}.broken").touch()
                asyncio.get_running_loop().call_later(0.5, marker.unlink, True)
                await asyncio.gather(asyncio.sleep(0.6), asyncio.to_thread(self._operate, "sigkill", app))
            elif fault == "outage":
                (marker := self.s.folder / f"{app}.outage").touch()
                await asyncio.sleep(1.5)
                marker.unlink(missing_ok=True)
            elif fault == "failed deploy":
                release(self.s.folder, app, "half a file (")
                try:
                    with contextlib.suppress(grpc.RpcError):
                        await asyncio.to_thread(self._operate, "restart", app)
                    await asyncio.to_thread(self._operate, "sigkill", app)
                    await asyncio.sleep(0.3)
                finally:
                    release(self.s.folder, app)
            elif fault == "descriptors":
                front = await asyncio.to_thread(self._settled_front)
                _, most = front.rlimit(resource.RLIMIT_NOFILE)
                front.rlimit(resource.RLIMIT_NOFILE, (3, most))
                await asyncio.sleep(0.3)
                front.rlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 20), most))
            else:
                if fault == "reload":
                    self._revisions[app] += 1
                    self.s.write(apps_file(self._revisions))
                await asyncio.to_thread(self._operate, fault, app)

    def _settled_front(self):
        """A fault in a front that is still starting `calm` would touch that app."""
        if not self._fronts:
            return self.s.front
        status = eventually(lambda: (now := self.s.status())["apps"][-1]["state"] == "ready" and now)
        return psutil.Process(status["front_pid"])

    def _operate(self, fault, app):
        s, request = self.s, admin_pb2.AppRequest(app=app)
        children = {child.pid: child for child in self._settled_front().children()}
        if fault in ("sigkill", "sigstop"):
            pids = [worker["pid"] for worker in s.app(app)["workers"]]
            if worker := children.get(random.choice(pids or [0])):
                worker.send_signal(signal.SIGKILL if fault == "sigkill" else signal.SIGSTOP)
        elif fault == "template":  # workers have taken their apps' names
            for child in children.values():
                is_program = {"chaotic_program", "release.py"} & {*child.cmdline()}
                if child.name() not in (*VICTIMS, "calm", "shipped") and not is_program:
                    child.kill()
        elif fault == "upgrade":
            s.upgrade()
        elif fault == "stop":
            s.admin("StopApp", request)
            s.admin("StartApp", request)
        elif fault == "reload":
            s.admin("Reload", response=admin_pb2.ReloadResponse)
        else:
            s.restart(app, force=fault == "force")


def check(told, executions, overlaps):
    """`executions` has, by call, the pid of each run."""
    problems = [f"call {number} overlapped another on its key" for number in overlaps]
    for number, call in told.items():
        runs, outcome = executions.get(number, []), call.answers[0] if call.answers else None
        expected = [number, number + 1, number + 2] if call.handler == "stream" else [number]
        # With no front to answer, only the call's own client can end it.
        cut_off = call.lost_its_front and not call.from_supervisor
        rules = {
            "did not get exactly one answer": len(call.answers) != 1 or not (call.from_supervisor or cut_off),
            "got an answer that it never should": outcome not in {"ok", *DID_NOT_RUN, *MAY_HAVE_RUN}
            and not cut_off,
            "got the wrong items": call.handler != "slowly"
            and call.items != expected[: None if outcome == "ok" else len(call.items)],
            "got a damaged body, or a short one that looked whole": outcome == "damaged",
            "succeeded without running": outcome == "ok" and not runs,
            "ran, and was told that it did not": outcome in DID_NOT_RUN and runs,
            "was repeated": len(runs) > (2 if call.handler in ("again", "stream") else 1)
            or len(set(runs)) < len(runs),
            "failed on an app that nobody touched": call.app == "calm" and outcome != "ok" and not cut_off,
        }
        problems += [
            f"call {number} {rule}: {call}, run by {runs}" for rule, broken in rules.items() if broken
        ]
    return problems


def _is_at_rest(s):
    """An app's `start` may have met an upgrade, or a front that was killed."""
    try:
        for app in s.status()["apps"]:
            if app["state"] == "stopped":
                s.admin("StartApp", admin_pb2.AppRequest(app=app["name"]))
    except grpc.RpcError:
        return False
    return len(s.fronts()) == 1


def chaos(folder, faults, seed, fronts=False):
    """Returns the problems, and a summary."""
    s = Supervisor(folder, apps_file(Counter()), directory=folder, env={"PYTHONPATH": str(APPS)})
    for app in (*VICTIMS, "calm"):
        release(folder, app)
    run = Run(s, seed, fronts)
    try:
        calm = s.start().app("calm")["pid"]
        asyncio.run(run.go(faults))

        def settled():
            if fronts and not _is_at_rest(s):
                return False
            for app, handler in itertools.product(VICTIMS, ("on_loop", "plain", "again")):
                with contextlib.suppress(CallError):  # a stall is found only by calls
                    s.call(app, handler, {"id": 0, "key": "", "seconds": 0}, timeout=0.3)
            apps = s.status()["apps"]
            gauges = ("calls_in_flight", "buffered_bytes", "stranded", "draining_pids")
            return (
                all(app["state"] in AT_REST and not any(app[gauge] for gauge in gauges) for app in apps)
                and apps
            )

        *victims, untouched = eventually(settled)
        run.programs.finish()
    finally:
        s.stop(drain=60)  # a forced stop would cut `steady` short
    executions = defaultdict(list)
    for number, pid in map(str.split, s.notes("executions")):
        executions[int(number)].append(pid)
    problems = check(run.told, executions, s.notes("overlaps"))
    problems += run.programs.problems() + run.deploys.problems()
    problems += ["the untouched app was restarted"] * (
        untouched["restarts"] if fronts else untouched["pid"] != calm
    )
    problems += ["the front logged a traceback of its own"] * ("/app_supervisor/" in s.log())
    return problems, {
        "faults": run.faults.total(),
        "restarts": sum(app["restarts"] for app in victims),
        "stalls cured": s.log().count("incident (stalled)"),
        "upgrades": s.log().count("a new front has taken over"),
        "fronts lost": s.log().count("(front): incident"),
        "calls": len(run.told),
        "calls to the untouched app": sum(call.app == "calm" for call in run.told.values()),
        "whole bodies for slow callers": sum(
            (call.handler, call.answers) == ("slowly", ["ok"]) for call in run.told.values()
        ),
        "run again": sum(len(runs) > 1 for runs in executions.values()),
        **run.programs.summary(),
        "deploys that ended as they should": run.deploys.steps.total(),
        **Counter(answer for call in run.told.values() for answer in call.answers),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--fronts", action="store_true", help="upgrade and kill the front too")
    arguments = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    problems, summary = chaos(folder, arguments.faults, arguments.seed, fronts=arguments.fronts)
    print(*problems[:50], summary, f"{len(problems)} problems; the log is in {folder}", sep=os.linesep)
    sys.exit(bool(problems))
