"""The chaos run's deploys: one app gets good and flawed releases, canaries and rollbacks, under load."""

import asyncio
import contextlib
import http.client
import itertools
import random
import shutil
import signal
import threading
import time
from collections import Counter

import grpc
import psutil

from app_protos import admin_pb2
from chaos_programs import on_own_thread, signal_worker
from harness import APPS, background

SHIPPED = """
[apps.shipped]
app = "release:app"
directory = "current"
before_deploy = [["python", "release.py", "migrate"]]
[apps.follower]
command = ["python", "release.py", "follow"]
part_of = "shipped"
max_backoff = 0.2
"""
STEPS = (
    ("restart", "none"),
    ("restart", "migration"),
    ("restart", "import"),
    ("canary", "none"),
    ("canary", "route"),
    ("canary", "migration"),
    ("call off", "none"),
    ("rollback", "none"),
    ("sigkill", "import"),
)


class Deploys:
    """Steps come one at a time, so each has a known outcome unless something befalls the front meanwhile."""

    def __init__(self, supervisor, seed):
        self.s = supervisor
        self.upgrades = 0  # each of which deploys what is on disk
        self.steps = Counter()
        self.turn = asyncio.Lock()  # held for each step
        self._dice = random.Random(f"{seed} deploys")
        self._numbers = itertools.count()
        self._upsets = 0  # that are under way
        self._upset_at = 0.0
        self._may_lose = 0  # the one call in flight, for each worker that was killed
        self._problems = []
        self._link(self._new_release("none"))

    @contextlib.contextmanager
    def upset(self):
        """In this block, a call may fail and a step may end in any way."""
        self._upsets += 1
        try:
            yield
        finally:
            self._upset_at = time.monotonic() + 1  # a start that it failed is tried again after a pause
            self._upsets -= 1

    def _was_calm(self, since):
        return not self._upsets and self._upset_at < since

    async def keep_deploying(self, done):
        finished = threading.Event()
        calling = background(self._keep_calling, finished)
        try:
            for step in itertools.cycle(self._dice.sample(STEPS, len(STEPS))):
                if done.is_set():
                    break
                async with self.turn:
                    await on_own_thread(self._take_step, *step)
                await asyncio.sleep(0.1)
        finally:
            finished.set()
            await asyncio.wrap_future(calling)

    def _ask(self):
        """The release that answers a new client, or what went wrong."""
        connection = http.client.HTTPConnection(self.s.listeners["http"], timeout=60)
        try:
            connection.request(
                "GET", "/shipped/", headers={"X-Forwarded-For": f"10.0.0.{random.randrange(250)}"}
            )
            return connection.getresponse().read().decode()
        except (OSError, http.client.HTTPException) as error:
            return repr(error)
        finally:
            connection.close()

    def _keep_calling(self, finished):
        while not finished.wait(0.03):
            began = time.monotonic()
            if "worker_lost" in (answer := self._ask()) and self._may_lose:
                self._may_lose -= 1
            elif not answer[:1].isdigit() and self._was_calm(began):
                self._problems.append(f"a call was lost in a deploy: {answer}")

    def _new_release(self, flaw):
        (folder := self.s.folder / "releases" / f"{next(self._numbers)}-{flaw}").mkdir(parents=True)
        shutil.copy(APPS / "chaotic_release.py", folder / "release.py")
        return folder.name

    def _link(self, release):
        (self.s.folder / "next").symlink_to(f"releases/{release}")
        (self.s.folder / "next").replace(self.s.folder / "current")

    def _take_step(self, step, flaw):
        began, old, followed = time.monotonic(), self._ask(), self.s.noted("followed")[-1]
        self._link(new := self._new_release(flaw))
        try:
            outcome = self._operate(step)
        except grpc.RpcError as error:
            outcome = error.details()
        is_deployed = flaw == "none" and step in ("restart", "canary")
        serving, part = {self._ask() for _ in range(8)}, self.s.notes("followed")[-1]
        # After an earlier upset, the part may have been a release behind.
        is_right = serving == {new} == {part} if is_deployed else serving == {old} and part in (old, followed)
        if is_right:
            self.steps[step] += 1
        elif self._was_calm(began):
            self._problems.append(
                f"{step} from {old} to {new} left {serving} and {part}, and said: {outcome}"
            )
        if flaw != "none":
            self._link(self._new_release("none"))  # so that upgrades can succeed

    def _operate(self, step):
        s, request = self.s, admin_pb2.AppRequest(app="shipped")
        if step == "sigkill":  # a recovery, with a broken release on disk
            self._may_lose += 1
            if killed := signal_worker(s, "shipped", signal.SIGKILL):
                psutil.wait_procs([killed], 30)
            return ""
        if step in ("restart", "rollback"):
            s.restart("shipped")
            return s.admin("RollbackApp", request)["state"] if step == "rollback" else ""
        canary = ("restart", "shipped", "--canary", "50", "--for", "60" if step == "call off" else "3")
        running = background(s.cli, *canary)
        while step == "call off" and not running.done():
            time.sleep(0.5)
            with contextlib.suppress(grpc.RpcError):
                s.admin("CallOffCanary", request)
        return running.result().stdout + running.result().stderr

    def problems(self):
        return self._problems + check_releases(self.s.notes("releases"), self.upgrades)


def check_releases(notes, upgrades):
    """`notes` are in order, each an event and a release."""
    problems, seen = [], Counter()
    for event, release in map(str.split, notes):
        seen[event, release] += 1
        problems += [f"the migration of {release} overlapped another"] * (event == "overlapped")
        problems += [f"{release} was loaded unmigrated"] * (
            event == "loaded" and not seen["migrated", release]
        )
    repeats = sum(count - 1 for (event, _), count in seen.items() if event == "migrating")
    return problems + [f"{repeats} migrations were repeated, in {upgrades} upgrades"] * (repeats > upgrades)
