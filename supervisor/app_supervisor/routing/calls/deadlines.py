"""Each call's deadline: which limit gives it, when it passes, and what its caller is told."""

import asyncio
from collections.abc import Iterable
from time import monotonic

from app_protos.errors import CallError
from app_supervisor.routing.calls.call import Call, CallKind
from app_supervisor.routing.calls.phases import CallPhase

# A timer for each call is costly, and most calls end long before their deadline. So a call gets a timer only
# once its deadline is this near.
_NEAR_SECONDS = 0.3
TICK_SECONDS = 0.1


def set_deadline(call: Call) -> None:
    """Set the deadline, counted from the end of the request. Look up `call.endpoint` first."""
    deadline = call.deadline
    if call.request is not None:
        configured = path_timeout(call.path, call.queue.settings.timeouts)
    elif call.endpoint:
        configured = call.endpoint.timeout
    else:
        configured = call.configured_timeout if call.kind is CallKind.PROBE else 0
    limit = min(call.timeout, configured) if call.timeout and configured else call.timeout or configured
    # A workflow's timeout says how long its activity may take. Another caller's says only how long it waits.
    call.configured_timeout = limit if call.timeout and call.kind is CallKind.ACTIVITY else configured
    deadline.until_first = not limit or call.request is not None
    deadline.limit = limit or call.queue.timeout
    deadline.at = call.arrived + deadline.limit
    if call.heard_at:
        call.count_from_last_input()
    if deadline.limit < _NEAR_SECONDS or deadline.timer:
        _set_timer(call)


def limit_unattended(call: Call) -> None:
    """Give a stream or WebSocket whose client has gone the app's `timeout` in which to end."""
    call.deadline.limit = call.queue.timeout
    call.deadline.at = monotonic() + call.deadline.limit


def set_near_timers(calls: Iterable[Call], now: float) -> None:
    """Start timers for the calls whose deadlines are near. Call this every TICK_SECONDS."""
    for call in calls:
        if 0 < call.deadline.at < now + _NEAR_SECONDS and not call.deadline.timer:
            _set_timer(call)


def has_passed(call: Call) -> bool:
    """Whether the deadline has passed, or is about to.

    A client that enforces the same deadline may hang up just before our timer fires, and that should count as
    a timeout.
    """
    unattended = call.client_disconnect and call.began_at
    return not unattended and 0 < call.deadline.at < monotonic() + min(0.05, call.deadline.limit / 10)


def too_late(call: Call, key_holder: Call | None) -> CallError:
    """Build the deadline_exceeded error, naming the limit that passed and what the call was waiting for."""
    if call.deadline.limit == call.timeout:
        whose = "the caller's timeout"
    elif call.configured_timeout and (
        call.request or call.kind is CallKind.PROBE or call.handler in call.queue.settings.timeouts
    ):
        whose = "its `timeouts` entry"
    else:
        whose = "the app's default timeout" if call.deadline.until_first else "the handler's timeout"
    message = f"{whose} of {call.deadline.limit:.3g} s passed"
    if key_holder:
        message += f" while the call waited for its key, which {describe_holder(key_holder)}"
    elif call.phase is CallPhase.AWAITING_KEY:
        message += (
            " while the call waited for its key, which a call holds in the front that an upgrade replaced"
        )
    elif not call.lane:
        message += " while the call waited for a worker"
    return CallError("deadline_exceeded", message, retryable=bool(call.endpoint and call.endpoint.idempotent))


def describe_holder(call: Call) -> str:
    """Describe the call that holds a key, in words that complete "a key, which ..."."""
    text = f"call {call.call_id} to {call.name or 'a handler'} holds"
    if call.lane and call.stranded_at:
        remedy = f"`supervisor restart {call.queue.name} --force` ends it"
        text += f"; that call is stuck in worker {call.lane.pid}, and {remedy}"
    return text


def path_timeout(within_root: bytes, timeouts: dict[str, float]) -> float:
    """Return the timeout of the longest prefix of a decoded path that `timeouts` has, or 0."""
    if not timeouts:
        return 0
    path = within_root.decode(errors="replace")
    prefixes = [prefix for prefix in timeouts if prefix.startswith("/") and path.startswith(prefix)]
    return timeouts[max(prefixes, key=len)] if prefixes else 0


def _set_timer(call: Call) -> None:
    if call.deadline.timer:
        call.deadline.timer.cancel()
    call.deadline.timer = asyncio.get_running_loop().call_later(
        max(0.001, call.deadline.at - monotonic()), _expire, call
    )


def _expire(call: Call) -> None:
    call.deadline.timer = None
    if 0 < call.deadline.at <= monotonic():
        call.queue.cancel(call)
    elif call.deadline.at:  # an upload has moved it, or the timer was early
        _set_timer(call)
