"""A front that crashes or falls silent leaves its stacks, and the next front files them as an incident."""

import faulthandler
import os
import threading
from datetime import UTC, datetime

from app_protos.process.memory_files import memory_file
from app_protos.process.signals import DUMP_ALL_THREADS
from app_protos.report_pb2 import Incident
from app_supervisor.handover.parent_link import ParentLink, read_all
from app_supervisor.keeping.workers.evidence import parse_dump
from app_supervisor.parent.protocol import STACKS
from app_supervisor.processes import describe_exit

FRONT = "(front)"  # in place of an app's name, which can't look like this


def leave_stacks(link: ParentLink) -> int:
    """Have faulthandler write to a file that the parent keeps. Returns the signal that asks for a dump."""
    fd = memory_file("stacks")
    os.write(fd, b"%d\n" % threading.get_ident())  # faulthandler does not say which thread is the loop's
    faulthandler.enable(fd)
    faulthandler.register(DUMP_ALL_THREADS, fd)
    link.keep(STACKS, fd)
    return DUMP_ALL_THREADS


def incident(pid: int, exit_code: int, silence: str, stacks: int | None) -> Incident:
    """Build a lost front's incident. `silence` is in seconds, or empty if the front died by itself."""
    found = Incident(app=FRONT, pid=pid, time=datetime.now(UTC).isoformat().replace("+00:00", "Z"))
    if stacks is not None:
        loop_thread, _, dump = read_all(stacks).decode(errors="replace").partition("\n")
        os.close(stacks)
        found.stacks.extend(parse_dump(dump, {int(loop_thread): "MainThread"}, fatal=not silence))
    if silence:
        found.reason, found.summary = "unresponsive", f"the front's loop was silent for {silence} s"
    else:
        found.reason, found.summary = "crashed", f"the front {describe_exit(exit_code)}"
    if found.stacks and found.stacks[0].frames:
        top = found.stacks[0].frames[-1]
        found.summary += f" in {os.path.basename(top.file)}:{top.line} {top.function}"
    else:
        found.missing.append("stacks: the front ended with no chance to write them")
    return found
