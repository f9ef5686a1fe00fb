"""Add to an incident where each Python process of a program's tree stands."""

import contextlib
from collections import defaultdict

import anyio

from app_protos.blame import blame, find_culprit
from app_protos.report_pb2 import Incident, Stack
from app_supervisor.processes.programs import python_stacks
from app_supervisor.processes.programs.program import Program
from app_supervisor.processes.programs.python_stacks import NoStacksError, Threads

_MOST_PROCESSES = 64
_AT_ONCE = 4
_SECONDS = 5
_PLACES_IN_SUMMARY = 3


async def add_stacks(incident: Incident, program: Program) -> str:
    """Fill in `stacks` and `missing`. Returns the places for the summary, or "" if there are none."""
    found: dict[int, Threads] = {}
    turns, pids = anyio.Semaphore(_AT_ONCE), []

    async def read(pid: int) -> None:
        async with turns:
            try:
                found[pid] = await python_stacks.read(pid)
            except NoStacksError as error:
                if (note := f"Python stacks: {error}") not in incident.missing:
                    incident.missing.append(note)

    with anyio.move_on_after(_SECONDS) as limit:
        with contextlib.suppress(OSError):
            pids = await program.pids()
        async with anyio.create_task_group() as readers:
            for pid in pids[:_MOST_PROCESSES]:
                readers.start_soon(read, pid)
    if limit.cancelled_caught:
        incident.missing.append(f"the stacks that py-spy had not read within {_SECONDS} s")
    if len(pids) > _MOST_PROCESSES:
        incident.missing.append(f"processes past the first {_MOST_PROCESSES}")
    processes = {pid: found[pid] for pid in pids if found.get(pid)}
    if not processes and not incident.missing:
        incident.missing.append("stacks: none of its processes runs Python")
    incident.stacks.extend(_group(processes, program.code.directory))
    return _name_places(processes, program.code.directory)


def _group(processes: dict[int, Threads], directory: str) -> list[Stack]:
    """Make one entry of the threads that have the same stack, and put the app's own code first."""
    groups: dict[object, Stack] = {}
    for pid, threads in processes.items():
        for name, frames in threads:
            key = tuple((frame.file, frame.line) for frame in frames)
            stack = groups.setdefault(key, Stack(kind="thread", frames=frames))
            stack.count += 1
            stack.names.extend([f"{name} of {pid}"] * (stack.count <= 8))
    return sorted(groups.values(), key=lambda stack: -find_culprit(stack.frames, directory)[0])


def _name_places(processes: dict[int, Threads], directory: str) -> str:
    """Name one line for each process, as in "process 7 is in tasks.py:41 send"."""
    places: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
    for pid, threads in processes.items():
        _, frames = max(threads, key=lambda one: (find_culprit(one[1], directory)[0], one[0] == "MainThread"))
        places[find_culprit(frames, directory)[0], blame(frames, directory)].append(pid)
    likeliest = sorted(places.items(), key=lambda item: -item[0][0])[:_PLACES_IN_SUMMARY]
    return "; ".join(
        f"process {pids[0]} is in {place}" if len(pids) == 1 else f"{len(pids)} processes are in {place}"
        for (_, place), pids in likeliest
    )
