"""The rules that find a worker sick without a trial. They are pure functions of what the front has seen."""

from dataclasses import dataclass
from typing import NamedTuple

from app_supervisor.config.settings import AppSettings
from app_supervisor.text.units import duration, size

_PATIENCE = 6  # times hang_timeout, for a silent worker that may be making progress
# A worker just past max_memory may finish its calls, but not for long, and not if it goes on growing.
_MEMORY_GRACE_SECONDS = 2
_MEMORY_MARGIN = 1.25


@dataclass
class Facts:
    """What the front has seen of one worker. Each float is how many seconds a condition has held, or 0."""

    silent: float = 0
    using_cpu: bool = False
    has_wanted_call: bool = False  # it has started a call whose caller still waits
    wedged: float = 0  # strands fill a pool or a cap that other work wants
    oldest_strand: float = 0  # the age of the oldest strand, or of a call that ignores its cancellation
    key_blocked: float = 0
    memory: int = 0
    over_memory: float = 0
    overdue_background: str = ""
    left_to_trial: bool = False  # its strands come from a stall, and a trial will show whose fault that is


class Verdict(NamedTuple):
    reason: str
    summary: str
    kill: bool = False  # kill it at once, instead of replacing it and letting it drain
    urgent: bool = False  # other calls can't be served until it is replaced
    calls: tuple[int, ...] = ()  # the stalled calls, whose place the incident names
    must_exit_soon: bool = False  # its drain does not wait for those, since it may hold a lock outside itself


def judge(facts: Facts, app: AppSettings) -> Verdict | None:
    """Return a verdict on the worker, or None if it is well. A verdict to kill wins over the others."""
    verdicts = [
        verdict for rule in (_silence, _memory, _strands, _background) if (verdict := rule(facts, app))
    ]
    return max(verdicts, key=lambda verdict: verdict.kill, default=None)


def _silence(facts: Facts, app: AppSettings) -> Verdict | None:
    if facts.silent < app.hang_timeout:
        return None
    # An exclusive app's replacement can't start while this one lives.
    may_finish = facts.using_cpu and facts.has_wanted_call and not app.exclusive
    spared = may_finish and facts.silent < _PATIENCE * app.hang_timeout
    return Verdict("unresponsive", f"the loop has been silent for {duration(facts.silent)}", not spared, True)


def _memory(facts: Facts, app: AppSettings) -> Verdict | None:
    if not app.max_memory or facts.memory <= app.max_memory:
        return None
    near = facts.memory < _MEMORY_MARGIN * app.max_memory and facts.over_memory < _MEMORY_GRACE_SECONDS
    summary = (
        f"the worker and its children use {size(facts.memory)}, past max_memory of {size(app.max_memory)}"
    )
    return Verdict("memory", summary, not (near and facts.has_wanted_call))


def _strands(facts: Facts, app: AppSettings) -> Verdict | None:
    if facts.key_blocked >= app.hang_timeout:
        summary = f"a strand has kept a call from its key for {duration(facts.key_blocked)}"
        return Verdict("stranded", summary, urgent=True)
    if facts.left_to_trial:
        return None
    if facts.wedged >= app.hang_timeout:
        return Verdict(
            "stranded", f"strands have kept other work out for {duration(facts.wedged)}", urgent=True
        )
    if facts.oldest_strand >= app.strand_timeout:
        return Verdict("stranded", f"a strand has lived for {duration(facts.oldest_strand)}")
    return None


def _background(facts: Facts, _: AppSettings) -> Verdict | None:
    return Verdict("stalled", facts.overdue_background) if facts.overdue_background else None
