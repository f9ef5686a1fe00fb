"""Log lines and incidents as people read them, the same in the log and on the command line."""

import re
import time
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from app_protos.admin_pb2 import AppStatus, RouteStatus
from app_protos.report_pb2 import Incident, PoolFigures, StackFrame
from app_supervisor.text.units import counted, duration, timestamp

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_RUNTIME = re.compile(r"/app_(worker|protos)/|/(threading|asyncio/\w+|concurrent/futures/thread)\.py$")
_LIBRARY = re.compile(r".*/(?:site|dist)-packages/([^/.]+)")
_LONGEST_UNFOLDED = 3


def escape(text: str) -> str:
    """Escape control characters, so that an app's text can't move the cursor or fake a line."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def rate(per_second: float) -> str:
    digits = 0 if per_second >= 10 else 1 if per_second >= 0.1 else 2
    return f"{per_second:,.{digits}f}/s" if per_second else "-"


def ago(seconds: float) -> str:
    return f"{duration(seconds)} ago" if seconds >= 10 else f"{max(1, int(seconds))} s ago"


def clock(seconds: float) -> str:
    """A time of day in UTC, with its date unless that is today."""
    when = time.gmtime(seconds)
    return time.strftime("%H:%M:%S UTC" if when[:3] == time.gmtime()[:3] else "%b %d %H:%M:%S UTC", when)


def last_minute(of: AppStatus | RouteStatus) -> tuple[str, str, str]:
    """The share of errors, and the median and 99th percentile of latency."""
    if not of.calls_per_second:
        return "-", "-", "-"
    return f"{of.error_rate:.1%}", duration(of.latency_p50_seconds), duration(of.latency_p99_seconds)


def format_line(line: Any) -> str:
    """Format a log record, repeating its prefix on each of its lines."""
    source = f"{line.app or 'front'}[{line.pid}]" if line.pid else line.app or "front"
    call = f" call={line.call_id}" if line.call_id else ""
    prefix = f"{timestamp(line.time)} {line.level or '-':7} {source}{call}"
    return f"{prefix}: {line.message}".replace("\n", f"\n{prefix}| ")


def format_pool(pool: PoolFigures) -> str:
    counts = f"{pool.busy} of {pool.threads} busy, {pool.stranded} stranded, {pool.queued} queued"
    return f"pool {pool.name}: {counts}; work has waited {duration(pool.wait_seconds)} in all"


def format_evidence(incident: Incident, in_full: bool = True) -> str:
    """Format an incident's pools, calls and stacks, without its summary and its log."""
    lines = [format_pool(pool) for pool in incident.pools if pool.busy or pool.queued]
    for call in incident.calls[:10]:
        notes = [f"{name}={value}" for name, value in sorted(call.labels.items())] + [call.progress[:200]]
        lines.append(f"call {call.call_id} {call.handler}: {call.state}, {duration(call.age_seconds)} old")
        lines[-1] = " ".join([lines[-1], *notes]).rstrip()
    if len(incident.calls) > 10:
        lines.append(f"and {len(incident.calls) - 10} more calls")
    for stack in incident.stacks:
        if frames := [frame for frame in stack.frames if not _RUNTIME.search(frame.file)]:
            what = "the loop" if stack.kind == "loop" else counted(stack.count, stack.kind)
            names = ", ".join(dict.fromkeys(stack.names[:3])) + ", ..." * (stack.count > 3)
            lines.append(f"{what}{', stranded' * stack.stranded} ({names}):")
            lines += _format_frames(frames, in_full)
    return "\n".join(lines + [f"missing: {what}" for what in incident.missing])


def _format_frames(frames: list[StackFrame], in_full: bool) -> Iterator[str]:
    """Unless `in_full`, fold each long run of libraries' frames, so that the app's own stand out."""
    for in_library, group in groupby(frames, lambda frame: bool(_library(frame))):
        run = list(group)
        if in_library and len(run) > _LONGEST_UNFOLDED and not in_full:
            outer, run = run[:-1], run[-1:]
            yield f"    ... {len(outer)} frames in {', '.join(dict.fromkeys(map(_library, outer)))}"
        yield from (f"    {frame.file}:{frame.line} {frame.function}" for frame in run)


def _library(frame: StackFrame) -> str:
    match = _LIBRARY.match(frame.file)
    return match[1] if match else ""
