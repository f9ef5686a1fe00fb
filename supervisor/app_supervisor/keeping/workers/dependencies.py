"""The dependencies that all keepers share. Those from `reporting` are protocols, to keep imports one-way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from app_protos.admin_pb2 import DeployProgress
from app_protos.report_pb2 import Incident
from app_supervisor.config.settings import AppSettings
from app_supervisor.keeping.history import Histories
from app_supervisor.keeping.jobs.job_ledger import JobLedger
from app_supervisor.processes.workers.worker_handle import Launcher
from app_supervisor.routing.admission.locks import Locks
from app_supervisor.routing.calls.observer import Observer


class IncidentStore(Protocol):
    def add(self, incident: Incident) -> None: ...


class AppLogs(Protocol):
    def last_lines(self, app: str, pid: int) -> list[str]: ...
    def forget(self, app: str) -> None: ...


@dataclass
class Dependencies:
    launcher: Launcher
    logs: AppLogs
    incidents: IncidentStore
    observers: Sequence[Observer]
    locks: Locks
    # Binds the addresses in an app's `listen`, or raises StartError.
    reserve_addresses: Callable[[str, AppSettings], None]
    histories: Histories
    ledger: JobLedger
    apps_file: str
    # Operators' open commands. Each is given every app's name and the news of its deploy.
    followers: set[Callable[[str, DeployProgress], None]] = field(default_factory=set)
