"""Each call's deadline: which limit gives it, when it passes, and what its caller is told."""

import asyncio
from collections.abc import Iterable
from time import monotonic
from urllib.parse import unquote

from app_protos.errors import CallError
from app_supervisor.routing.calls.call import ACTIVITY, PROBE, Call, CallPhase

# A timer for each call is costly, and most calls end long before their deadline. So a call gets a timer only
# once its deadline is this near.
_NEAR_SECONDS = 0.3
TICK_SECONDS = 0.1


def set_deadline(call: Call) -> None:
    """Set the deadline, counted from the end of the request. Look up `call.target` first."""
    if (request := call.request) is not None:
        timeouts = call.queue.settings.timeouts
        declared = path_timeout(unquote(request.raw_path), request.root_path, timeouts) if timeouts else 0
    elif call.endpoint:
        declared = call.endpoint.timeout
    else:
        declared = call.configured_timeout if call.kind is PROBE else 0
    limit = min(call.timeout, declared) if call.timeout and declared else call.timeout or declared
    # A workflow's timeout says how long its activity may take. Another caller's says only how long it waits.
    call.configured_timeout = limit if call.kind is ACTIVITY else declared
    call.until_first = not limit or call.request is not None
    call.limit = limit = limit or call.queue.timeout
    call.deadline = call.arrived + limit
    if call.heard_at:
        call.count_from_last_input()
    if limit < _NEAR_SECONDS or call.timer:
        _set_timer(call)


def limit_unattended(call: Call) -> None:
    """Give a stream or WebSocket whose client has gone the app's `timeout` in which to end."""
    call.limit = call.queue.timeout
    call.deadline = monotonic() + call.limit


def set_near_timers(calls: Iterable[Call], now: float) -> None:
    """Start timers for the calls whose deadlines are near. Call this every TICK_SECONDS."""
    for call in calls:
        if 0 < call.deadline < now + _NEAR_SECONDS and not call.timer:
            _set_timer(call)


def has_passed(call: Call) -> bool:
    """Whether the deadline has passed, or is about to.

    A client that enforces the same deadline may hang up just before our timer fires, and that should count as
    a timeout.
    """
    unattended = call.client_disconnect and call.began_at
    return not unattended and 0 < call.deadline < monotonic() + min(0.05, call.limit / 10)


def too_late(call: Call, key_holder: Call | None) -> CallError:
    """Build the deadline_exceeded error, naming the limit that passed and what the call was waiting for."""
    if call.limit == call.timeout:
        whose = "the caller's timeout"
    elif call.configured_timeout and (
        call.request or call.kind is PROBE or call.handler in call.queue.settings.timeouts
    ):
        whose = "its `timeouts` entry"
    else:
        whose = "the app's default timeout" if call.until_first else "the handler's timeout"
    message = f"{whose} of {call.limit:.3g} s passed"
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
    if call.lane and call.phase is CallPhase.STRANDED:
        remedy = f"`supervisor restart {call.queue.name} --force` ends it"
        text += f"; that call is stuck in worker {call.lane.pid}, and {remedy}"
    return text


def path_timeout(path: str, root_path: str, timeouts: dict[str, float]) -> float:
    """Return the timeout of the longest prefix of a decoded path that `timeouts` has, or 0."""
    path = path.removeprefix(root_path) or "/"
    prefixes = [prefix for prefix in timeouts if prefix.startswith("/") and path.startswith(prefix)]
    return timeouts[max(prefixes, key=len)] if prefixes else 0


def _set_timer(call: Call) -> None:
    if call.timer:
        call.timer.cancel()
    call.timer = asyncio.get_running_loop().call_later(max(0.001, call.deadline - monotonic()), _expire, call)


def _expire(call: Call) -> None:
    call.timer = None
    if 0 < call.deadline <= monotonic():
        call.queue.cancel(call)
    elif call.deadline:  # an upload has moved it, or the timer was early
        _set_timer(call)
