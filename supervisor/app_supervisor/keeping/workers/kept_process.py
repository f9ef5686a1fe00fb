"""What is the same for every process that a keeper runs: an app's worker, a command, or a job's run."""

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from time import monotonic

import anyio
from anyio.abc import TaskGroup

from app_protos.report_pb2 import Incident, Manifest
from app_supervisor.config.settings import AppSettings
from app_supervisor.detection.verdicts import Verdict
from app_supervisor.keeping.history import EntryKind, History, HistoryEntry
from app_supervisor.keeping.plan.app_state import WorkerState
from app_supervisor.keeping.plan.decide import Tell
from app_supervisor.keeping.workers.dependencies import Dependencies
from app_supervisor.processes.programs.program import Program
from app_supervisor.processes.workers.worker_handle import WorkerHandle
from app_supervisor.routing.app_queue import AppQueue


class WorkerStage(Enum):
    """How far a worker's task has got. Its `WorkerPhase` is what the plan wants, which the task follows."""

    PROVING = auto()  # it has started, but may not serve yet; one that fails its checks ends here
    RUNNING = auto()  # it serves or drains, so an exit now is a crash
    STOPPING = auto()  # it has been told to exit, or is being killed


@dataclass
class WorkerContext:
    """What a worker's task shares with its keeper. The keeper writes `state`, and the task follows it."""

    state: WorkerState
    queue: AppQueue
    dependencies: Dependencies
    tell: Tell
    why_not_admit: Callable[[AppSettings, Manifest], str]
    starting: anyio.CancelScope  # cancelled once the plan no longer wants this worker to start
    already_failing: frozenset[str]  # background tasks whose failure is not a deploy's fault
    worker: "KeptProcess | None" = None


class RestartSummary:
    """Why a worker was replaced, as an entry in its app's history.

    Its incident and its replacement's start may come in either order, and either may never come.
    """

    def __init__(self, history: History) -> None:
        self.text = ""
        self._history = history
        self._entry = HistoryEntry(EntryKind.REPLACEMENT)

    def note_incident(self, incident: Incident) -> None:
        entry = self._entry
        self.text = entry.detail = incident.summary
        entry.incident = incident.id
        if not entry.reason:
            entry.time, entry.summary = time.time(), f"process {incident.pid} had a fault: {incident.reason}"
        self._history.record(entry)

    def note_replaced(self, reason: str) -> None:
        entry = self._entry
        entry.time, entry.reason, entry.summary, entry.detail = time.time(), reason, "", self.text
        self._history.record(entry)


class KeptProcess(ABC):
    def __init__(self, context: WorkerContext, process: WorkerHandle | Program) -> None:
        self.number = context.state.number
        self.settings = context.state.release.settings
        self.process = process
        self.pid = process.pid
        self.started_at = monotonic()
        self.verdict: Verdict | None = None
        self.summary = RestartSummary(context.dependencies.histories.of(context.queue.name))
        self.stage = WorkerStage.PROVING
        self._context = context
        self._changed = asyncio.Event()
        self._incident_filed = asyncio.Event()
        self._tasks: TaskGroup  # while `run` runs
        self._for_log = {"app": context.queue.name}

    @property
    def state(self) -> WorkerState:
        return self._context.state

    @property
    def stopping(self) -> bool:
        return self.stage is WorkerStage.STOPPING

    def wake(self) -> None:
        """Make the process's task look again at its state."""
        self._changed.set()

    @abstractmethod
    async def run(self, must_be_healthy: bool) -> None:
        """Follow `state` until the process and its descendants are dead. Cancellation kills them.

        Raises StartError if it never got ready.
        """

    @abstractmethod
    def mark_for_replacement(self, verdict: Verdict) -> None:
        """Have the process killed or replaced, with an incident."""

    @abstractmethod
    async def look(self) -> Incident:
        """What an incident would show now, for `supervisor stacks`."""

    def _add_incident(self, incident: Incident) -> None:
        """Store the incident, and put it in the history. A job's scheduler records its runs there itself."""
        self._context.dependencies.incidents.add(incident)
        if not self.state.run:
            self.summary.note_incident(incident)
        self._incident_filed.set()

    async def _wait(self, until: float = math.inf) -> None:
        """Wait for `wake`, or until that time on the monotonic clock."""
        with anyio.move_on_after(until - monotonic()):
            await self._changed.wait()
        self._changed.clear()
