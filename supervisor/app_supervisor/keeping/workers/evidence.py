"""Turn a worker's stack dump or snapshot into an incident's stacks and its summary."""

import re
from collections.abc import Mapping, Sequence

from app_protos.blame import blame, find_culprit, is_in_folder, is_suspect
from app_protos.report_pb2 import Incident, Stack, StackFrame
from app_supervisor.text.units import counted

_THREAD = re.compile(r"(Current thread|Thread) 0x([0-9a-f]+).*|Stack \(most recent call first\):")
_FRAME = re.compile(r'  File "(.*)", line (\d+|\?\?\?) in (.*)')


def parse_dump(dump: str, names: Mapping[int, str], fatal: bool) -> list[Stack]:
    """Group the threads that faulthandler wrote out. After a fault, the one that faulted comes first."""
    threads: list[tuple[str, list[StackFrame]]] = []
    frames: list[StackFrame] = []
    for line in dump.splitlines():
        if match := _THREAD.fullmatch(line):
            name = names.get(int(match[2], 16), f"0x{match[2]}") if match[2] else "MainThread"
            frames = []
            threads.insert(0 if fatal and match[1] == "Current thread" else len(threads), (name, frames))
        elif match := _FRAME.fullmatch(line):
            frames.insert(0, StackFrame(file=match[1], line=int(match[2].strip("?") or 0), function=match[3]))
    loop = "loop" if "loop" in names.values() else "MainThread"  # a WSGI app may have the main thread
    groups: dict[object, Stack] = {}
    for name, frames in threads:
        if not any(frame.function == "_watch" and "/app_worker/" in frame.file for frame in frames):
            kind = "loop" if name == loop else "thread"
            key = (kind, *((frame.file, frame.line) for frame in frames))
            stack = groups.setdefault(key, Stack(kind=kind, frames=frames))
            stack.count += 1
            stack.names.extend([name] * (stack.count <= 8))
    return sorted(groups.values(), key=lambda stack: not fatal and stack.kind != "loop")


def rank(stack: Stack, directory: str) -> tuple[bool, bool, bool, int]:
    """A sort key that puts strands first, then stacks in the app's own code, then the most common."""
    has_own = any(is_in_folder(frame.file, directory) for frame in stack.frames)
    return not stack.stranded, not has_own, not _has_suspect(stack), -stack.count


def summarise(incident: Incident, lead: str, directory: str) -> str:
    """Return the incident's summary: `lead`, the symptom that the front saw, plus the code to blame."""
    stacks = incident.stacks
    if incident.reason in ("stranded", "") and any(stack.stranded for stack in stacks):
        return _summarise_strands(incident, directory)
    if incident.reason == "crashed" and stacks:
        return f"{lead} in {blame(stacks[0].frames, directory)}"
    if incident.reason == "unresponsive":
        return lead + _locate_silence(stacks, directory)
    return lead


def _summarise_strands(incident: Incident, directory: str) -> str:
    """Describe the most telling strand. A thread is preferred to the cancelled task that waits for it."""
    stack = max(
        (stack for stack in incident.stacks if stack.stranded),
        key=lambda stack: (_is_apps(stack, directory), stack.kind != "task", stack.count),
    )
    place = blame(stack.frames, directory)
    # Stacks that differ only below the app's line are one problem.
    alike = (other for other in incident.stacks if other.stranded and other.kind == stack.kind)
    count = sum(o.count for o in alike if o.pool == stack.pool and blame(o.frames, directory) == place)
    verb = "are" if count > 1 else "is"
    if stack.kind == "task":
        return f"{counted(count, 'cancelled call')} {verb} still running in {place}"
    plural = "processes" if stack.kind == "process" else "threads"
    if not stack.pool:
        return f"{count} {plural if count > 1 else stack.kind} {verb} stranded in {place}"
    width = next((pool.threads for pool in incident.pools if pool.name == stack.pool), count)
    return f"{count} of {width} {plural} in pool {stack.pool} {verb} stranded in {place}"


def _locate_silence(stacks: Sequence[Stack], directory: str) -> str:
    busy = list(filter(_has_suspect, stacks))
    loop = next((stack for stack in busy if stack.kind == "loop"), None)
    thread = max((s for s in busy if s.kind != "loop"), key=lambda s: _is_apps(s, directory), default=None)
    where = f" in {blame(loop.frames, directory)}" if loop else ", and runs none of the app's code"
    if thread and (not loop or (_is_apps(thread, directory) and not _is_apps(loop, directory))):
        return f"{where}; a thread is in {blame(thread.frames, directory)}"
    return where if loop else ""


def _has_suspect(stack: Stack) -> bool:
    return any(is_suspect(frame.file) for frame in stack.frames)


def _is_apps(stack: Stack, directory: str) -> bool:
    return find_culprit(stack.frames, directory)[0] > 1
