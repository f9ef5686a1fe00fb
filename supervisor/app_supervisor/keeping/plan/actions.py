"""What a keeper's plan asks it to do.

There is no action to drain or kill a worker, since each worker's task follows its WorkerState.
"""

from dataclasses import dataclass

from app_supervisor.keeping.plan.app_state import Deploy, Release, Reply
from app_supervisor.processes.code import Code


@dataclass(frozen=True)
class Launch:
    worker: int
    release: Release
    fresh_after: float | None  # the template's libraries must be as new as this time; None takes any template
    must_be_healthy: bool
    compare_with: Code | None  # what last served, if this start may turn out to change nothing


@dataclass(frozen=True)
class Prepare:
    """Run the release's `before_deploy`."""

    release: Release


@dataclass(frozen=True)
class CancelPreparing:
    pass


@dataclass(frozen=True)
class DeployBegan:
    deploy: Deploy


@dataclass(frozen=True)
class DeployEnded:
    """Each `DeployBegan` is followed by one of these, before the next."""

    deploy: Deploy
    error: str = ""


@dataclass(frozen=True)
class CanaryBegan:
    """Its first worker is ready. Compare the releases until `on_canary_ended` or `DeployEnded`."""

    deploy: Deploy


@dataclass(frozen=True)
class CountLoss:
    """A worker has had its first fault during a canary, which counts against its release."""

    is_canary: bool
    reason: str


@dataclass(frozen=True)
class Loaded:
    """An app that had no code has started on what is on disk."""

    release: Release


@dataclass(frozen=True)
class AnswerCommand:
    reply: Reply
    error: str = ""


@dataclass(frozen=True)
class CountRestart:
    reason: str
    replaced: int | None  # the number of the worker, if it was replaced for a fault of its own


@dataclass(frozen=True)
class ReportFailure:
    what: str
    error: str
    next_step: str
    repeated: bool


DeployAction = Prepare | CancelPreparing | DeployBegan | CanaryBegan | CountLoss | DeployEnded | Loaded
Action = Launch | DeployAction | AnswerCommand | CountRestart | ReportFailure
