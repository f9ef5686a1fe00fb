"""The call that the running code belongs to."""

import asyncio
import json
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from app_protos.errors import format_call_id
from app_protos.formats.headers import Metadata, unpack_metadata
from app_worker.app_errors import CallEndedError

_DETAILS_LIMIT = 64 * 1024


class Work:
    """A part of a call that runs off the loop, on a thread or in a child process."""

    thread = 0
    in_child = False
    awaited = False  # the call has waited for this work, so it is not fire-and-forget
    unwanted = False  # nothing waits for it any more

    def __init__(self) -> None:
        self.since = time.monotonic()

    def has_ended(self) -> bool:
        """Whether the work is over. Only work that can't remove itself from its call overrides this."""
        return False

    def strand(self) -> None:
        """Note that nothing waits for this work any more."""
        self.unwanted = True

    def withdraw(self) -> bool:
        """Take the work out of its queue. False if it has started, or its pool does not allow that."""
        return False


class Unpooled(Work):
    """A thread that belongs to no pool, or a child process if `thread` is None."""

    def __init__(self, runs: Callable[[], bool], thread: int | None = None) -> None:
        super().__init__()
        self.thread = thread or 0
        self.in_child = thread is None
        self._runs = runs

    def has_ended(self) -> bool:
        return not self._runs()


@dataclass(slots=True, eq=False, repr=False)
class AppCall:
    """One run of a handler, a route or other app code. A subclass says where its output goes."""

    app: str
    handler: str
    name: str  # for people: the handler, or an HTTP route
    number: int
    headers: bytes
    state: Any
    deadline: float  # 0 for none

    ended: bool = False  # nobody waits for the call any more
    cancelled: bool = False
    answered: bool = False  # the answer has been sent, so whatever still runs is background work
    completed: bool = False  # one of the call's strands went on to return without an error
    task: asyncio.Task[Any] | None = None  # None once it has finished
    # The tasks that the call has started and that still run, each with its start time.
    subtasks: dict[asyncio.Task[Any], float] | None = None
    progressed_at: float = 0.0
    details: bytes = b""
    labels: dict[str, str] | None = None
    metadata: Metadata | None = None
    offloads: set[Work] = field(default_factory=set)
    # The offload that runs the whole call, as for a plain `def` handler. While it is queued, the call has not
    # started.
    own_offload: Work | None = None

    @property
    def call_id(self) -> str:
        return format_call_id(self.number)

    def live_tasks(self) -> list[tuple[asyncio.Task[Any], float]]:
        """The call's own task and its subtasks, oldest first, each with its start time."""
        own = [(self.task, 0.0)] if self.task else []
        return [*own, *(self.subtasks or {}).copy().items()]

    def forget_ended_work(self) -> None:
        self.offloads.difference_update([work for work in list(self.offloads) if work.has_ended()])

    def begin(self) -> None:
        """Called just before the app's code runs, on the thread that will run it."""

    def on_heartbeat(self) -> None:
        """Called after each heartbeat, on any thread."""

    def on_labels(self) -> None:
        """Called when `labels` has changed, on any thread."""

    async def emit(self, item: bytes) -> None:
        """Hand over a stream's item, waiting while its reader is behind."""
        raise NotImplementedError


current_call: ContextVar[AppCall | None] = ContextVar("current_call", default=None)


class Context:
    """What a handler may know of its call. Usable from the loop and from threads."""

    def __init__(self, call: AppCall) -> None:
        self._call = call
        self.app = call.app
        self.handler = call.handler
        self.call_id = call.call_id
        self.state = call.state

    @property
    def metadata(self) -> Metadata:
        """gRPC metadata or HTTP headers, by lower-case name."""
        if self._call.metadata is None:
            self._call.metadata = unpack_metadata(self._call.headers)
        return self._call.metadata

    def time_remaining(self) -> float | None:
        """Seconds until the call's deadline, or None if it has none."""
        deadline = self._call.deadline
        return max(0.0, deadline - time.monotonic()) if deadline else None

    @property
    def cancelled(self) -> bool:
        """Whether the caller has given up, or the deadline has passed."""
        return self._call.cancelled or self.time_remaining() == 0

    def label(self, **labels: object) -> None:
        """Attach labels to the call. They appear in the log lines about its strands, and in incidents."""
        added = {name: " ".join(str(value)[:200].splitlines()) for name, value in labels.items()}
        self._call.labels = {**(self._call.labels or {}), **added}
        self._call.on_labels()

    def heartbeat(self, details: object = None) -> None:
        """Report progress. `details` is anything that JSON can hold, up to 64 KiB.

        Raises CallEndedError once the call has ended.
        """
        call = self._call
        if call.ended or self.cancelled:
            raise CallEndedError(
                f"call {self.call_id} has ended" if call.number else "the worker is stopping"
            )
        if details is not None or not call.details:
            encoded = json.dumps(details, default=str).encode()
            if len(encoded) > _DETAILS_LIMIT:
                raise ValueError(
                    f"heartbeat details take {len(encoded)} bytes; the limit is {_DETAILS_LIMIT}"
                )
            call.details = encoded
        call.progressed_at = time.monotonic()
        call.on_heartbeat()

    @property
    def last_details(self) -> Any:
        """On a Temporal retry, the details of the previous attempt's last heartbeat; otherwise None."""
        details = self.metadata.get("heartbeat-details-bin")
        return json.loads(details) if details else None


def context() -> Context:
    call = current_call.get()
    if call is None:
        raise RuntimeError(
            "context() works only during a call: in a handler, a route, a background task, "
            "or work that they offload"
        )
    return Context(call)
