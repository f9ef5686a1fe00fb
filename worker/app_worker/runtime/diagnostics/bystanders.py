"""List what is alive in a worker that could be holding a lock or a connection which calls wait for."""

import asyncio
import threading
from collections.abc import Container, Iterator, Sequence
from functools import cached_property

from app_protos.blame import is_suspect
from app_protos.link_pb2 import Look
from app_worker.runtime.diagnostics import backtraces, holding, references
from app_worker.runtime.diagnostics.backtraces import Backtrace
from app_worker.runtime.diagnostics.library_state import pool_fails_to_connect, timeout_of_thread
from app_worker.runtime.diagnostics.own_code import OwnCode
from app_worker.runtime.diagnostics.places import Places
from app_worker.runtime.diagnostics.positions import Part


class Bystanders:
    def __init__(self, own_code: OwnCode, places: Places, from_start_up: Container[object]) -> None:
        """`from_start_up` has the tasks and threads that were alive when the app had started."""
        self._own_code = own_code
        self._places = places
        self._from_start_up = from_start_up

    def __iter__(self) -> Iterator[Look.Bystander]:
        for call, parts in self._places.by_call.items():
            yield self._bystander(self._places.kind_of_call(parts), parts, call.number)
        for part in self._places.parts:
            if part.call not in self._places.by_call and (found := self._describe_other(part)):
                yield found
        if any(not self._names.releasing.isdisjoint(timer.callbacks) for timer in self._places.timers):
            yield Look.Bystander(waits=Look.SLEEP, may_hold_lock=True)
        if any(map(pool_fails_to_connect, self._places.samples.values())):
            yield Look.Bystander(waits=Look.OUTSIDE)

    def _describe_other(self, part: Part) -> Look.Bystander | None:
        """Describe a task or thread that serves no caller, unless it has nothing to do with the app."""
        position = part.position
        if position.queued:
            return None
        kind = self._places.kind_of_part(part)
        if kind == Look.SIGNAL and timeout_of_thread(part):
            kind = Look.SLEEP
        files = [code.co_filename for code, _ in position.backtrace]
        is_job = bool(position.pool) or position.kind == "process" or self._began_later(part)
        if self._own_code.lines_in(_whole_backtrace(part)) or position.pool or position.kind == "process":
            found = self._bystander(kind, [part])
            found.is_job = is_job
            return found
        if any("/app_worker/" in file for file in files):
            return None
        if kind == Look.SLEEP and not any(map(is_suspect, files)):  # such as a `threading.Timer`
            return Look.Bystander(waits=kind, is_job=True)
        return Look.Bystander(waits=kind) if is_job and position.kind == "task" else None

    def _bystander(self, kind: "Look.Waits", parts: Sequence[Part], call: int = 0) -> Look.Bystander:
        lines = [line for part in parts for line in _whole_backtrace(part)]
        for frame in (frame for part in parts for frame in backtraces.frames_of(part.source)):
            lines += [(one.f_code, one.f_lineno) for one in references.suspended_generators(frame)]
        own = self._own_code.lines_in(tuple(lines))
        return Look.Bystander(
            waits=kind,
            call=call,
            may_hold_lock=any(holding.may_hold_lock(*line, self._names) for line in own),
            may_hold_connection=any(holding.may_hold_connection(*line) for line in own),
        )

    @cached_property
    def _names(self) -> holding.OwnNames:
        return holding.own_names(self._own_code.has_file)

    def _began_later(self, part: Part) -> bool:
        """Whether a task or thread began after start-up, as a job does, and a scheduler does not."""
        threads = (thread for thread in threading.enumerate() if thread.ident == part.thread)
        owner = part.source if isinstance(part.source, asyncio.Task) else next(threads, None)
        return owner not in self._from_start_up


def _whole_backtrace(part: Part) -> Backtrace:
    """A position keeps only the innermost frames, but the `with` that holds a lock may be further out."""
    frames = backtraces.frames_of(part.source)
    return (*((frame.f_code, frame.f_lineno) for frame in frames), *part.position.backtrace)
