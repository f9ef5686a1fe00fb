"""Turn what a worker left, or said, into an incident's stacks and its leading sentence."""

import re
from collections.abc import Mapping

from app_protos.blame import blame, is_suspect
from app_protos.report_pb2 import Incident, Stack, StackFrame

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
    groups: dict[object, Stack] = {}
    for name, frames in threads:
        if not any(frame.function == "_watch" and "/app_worker/" in frame.file for frame in frames):
            kind = "loop" if name == "MainThread" else "thread"
            key = (kind, *((frame.file, frame.line) for frame in frames))
            stack = groups.setdefault(key, Stack(kind=kind, frames=frames))
            stack.count += 1
            stack.names.extend([name] * (stack.count <= 8))
    return sorted(groups.values(), key=lambda stack: not fatal and stack.kind != "loop")


def rank(stack: Stack) -> tuple[bool, bool, int]:
    """What a reader should see first."""
    return not stack.stranded, not any(map(is_suspect, stack.frames)), -stack.count


def summarise(incident: Incident, lead: str, directory: str) -> str:
    """One sentence: `lead`, which is what the front saw, with the place that the stacks point to."""
    stacks = incident.stacks
    if incident.reason in ("stranded", "") and stacks and stacks[0].stranded:
        count, place = stacks[0].count, blame(stacks[0].frames, directory)
        if stacks[0].kind == "task":
            return f"{count} cancelled {'calls are' if count > 1 else 'call is'} still running in {place}"
        width = next((pool.threads for pool in incident.pools if pool.name == stacks[0].pool), count)
        verb = "are" if count > 1 else "is"
        return f"{count} of {width} threads in pool {stacks[0].pool} {verb} stranded in {place}"
    if incident.reason == "crashed" and stacks:
        return f"{lead} in {blame(stacks[0].frames, directory)}"
    if incident.reason == "unresponsive":
        busy = next((stack for stack in stacks if any(map(is_suspect, stack.frames))), None)
        if busy and busy.kind == "loop":
            return f"{lead} in {blame(busy.frames, directory)}"
        if busy:
            return f"{lead}, and runs none of the app's code; a thread is in {blame(busy.frames, directory)}"
    return lead
