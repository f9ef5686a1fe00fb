"""The chaos run's commands and jobs: what is done to them, and what must hold of them."""

import asyncio
import contextlib
import random
import signal
import time
from collections import Counter, defaultdict
from typing import NamedTuple

import grpc
import psutil

from app_protos import admin_pb2
from harness import alive, background


def _table(name, kind, settings):
    return f'[apps.{name}]\ncommand = ["python", "-m", "chaotic_program", "{name}", "{kind}"]\n{settings}\n'


# Only `hurt` is sent signals. The others follow the deploys of `a`, and only a lost front may cut them short.
PROGRAMS = (
    _table("hurt", "command", "progress_timeout = 2\ndrain_timeout = 1\nmax_backoff = 0.2")
    + _table("steady", "command", 'part_of = "a"\nmax_backoff = 0.2')
    + _table("asked", "job", 'part_of = "a"\nschedule = "0 0 29 2 *"')
    + _table("minutely", "job", 'schedule = "* * * * *"')
)
FAULTS = ("sigkill", "sigstop", "restart", "force", "stop", "restart steady", "restart asked", *["run"] * 7)


async def on_own_thread(func, *args):
    """The loop's few threads are left for the apps' faults."""
    await asyncio.wrap_future(background(func, *args))


def signal_worker(s, app, number):
    """Returns the process, or None if the supervisor has no such child."""
    pid = s.app(app)["pid"]
    for process in psutil.Process(s.process.pid).children(recursive=True):
        if process.pid == pid:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
            return process


class Note(NamedTuple):
    app: str
    event: str
    pid: int
    time: float


class Programs:
    def __init__(self, supervisor, seed):
        self.s = supervisor
        self.fronts_killed = 0
        self.starts = Counter()  # of the job `asked`, by what the operator was told
        self.failed_runs = Counter()  # by job, as the supervisor reports them
        self._dice = random.Random(f"{seed} programs")
        self._span = (0, 0)

    async def keep_troubling(self, done):
        began = time.time()  # no run is owed for a minute that came before the supervisor was up
        async with asyncio.TaskGroup() as trouble:
            while not done.is_set():
                trouble.create_task(on_own_thread(self._inject, self._dice.choice(FAULTS)))
                await asyncio.sleep(self._dice.uniform(0.2, 1))
        self._span = (began, time.time())

    def _inject(self, fault):
        s, request = self.s, admin_pb2.AppRequest(app="hurt")
        with contextlib.suppress(grpc.RpcError):  # no front, or an upgrade is under way
            if fault == "run":
                self._run()
            elif fault in ("sigkill", "sigstop"):
                signal_worker(s, "hurt", signal.SIGKILL if fault == "sigkill" else signal.SIGSTOP)
            elif fault == "stop":
                s.admin("StopApp", request)
                s.admin("StartApp", request)
            else:
                s.restart(fault.partition(" ")[2] or "hurt", force=fault == "force")

    def _run(self):
        try:
            self.s.admin("StartApp", admin_pb2.AppRequest(app="asked"))
            self.starts["accepted"] += 1
        except grpc.RpcError as error:
            is_refused = "never overlap" in error.details() or "upgrade is under way" in error.details()
            self.starts["refused" if is_refused else "unknown"] += 1

    def finish(self):
        """Call this once the supervisor is at rest."""
        log = self.s.log()
        self.failed_runs.update(
            {job: log.count(f"{job}: incident (job_failed)") for job in ("asked", "minutely")}
        )

    def notes(self):
        lines = map(str.split, self.s.notes("programs"))
        return [Note(app, event, int(pid), float(when)) for app, event, pid, when in lines]

    def problems(self):
        """Call this once the supervisor has exited."""
        notes = self.notes()
        orphans = [f"{note} outlived the supervisor" for note in notes if _is_still_running(note)]
        minutes = range(int(self._span[0] // 60) + 1, int(self._span[1] // 60) + 1)
        return orphans + check_programs(notes, self.starts, self.failed_runs, self.fronts_killed, minutes)

    def summary(self):
        began = Counter(note.app for note in self.notes() if note.event == "began")
        return {
            "commands started": began["hurt"] + began["steady"],
            "jobs run": began["asked"] + began["minutely"],
            "jobs refused": self.starts["refused"],
        }


def _is_still_running(note):
    with contextlib.suppress(psutil.Error):
        return alive(note.pid) and "chaotic_program" in psutil.Process(note.pid).cmdline()


def check_programs(notes, starts, failed_runs, fronts_killed, minutes):
    """`minutes` are those that began during the run, counted from 1970."""
    events = defaultdict(list)
    for note in notes:
        events[note.app, note.event].append(note)
    problems = [f"{note} met another copy, or its orphan" for note in notes if note.event == "overlapped"]
    for app in ("steady", "asked"):
        cut = {note.pid for note in events[app, "began"]} - {note.pid for note in events[app, "finished"]}
        problems += [f"{app} was cut short: {cut}"] * (len(cut) > fronts_killed)
    runs = len(events["asked", "began"])
    problems += [f"{runs} runs for {starts}: one was repeated"] * (
        runs > starts["accepted"] + starts["unknown"]
    )
    problems += [f"{runs} runs for {starts}: one never came"] * (
        runs + failed_runs["asked"] < starts["accepted"]
    )
    by_minute = Counter(int(note.time // 60) for note in events["minutely", "began"])
    problems += [f"minute {minute} was run {count} times" for minute, count in by_minute.items() if count > 1]
    missed = set(minutes) - by_minute.keys()
    return problems + [f"minutes {missed} never came"] * (len(missed) > failed_runs["minutely"])
