"""Stacks, incidents and history."""

import textwrap
from datetime import datetime

from app_protos.admin_pb2 import Event
from app_protos.report_pb2 import Incident
from app_supervisor.cli.output import table
from app_supervisor.reporting.text import format_evidence
from app_supervisor.text.units import duration

_HISTORY_COLUMNS = ("TIME", "APP", "KIND", "RESULT", "COMMIT", "WHAT")


def stacks(snapshot: Incident) -> str:
    return f"{snapshot.app}, pid {snapshot.pid}: {snapshot.summary}\n{format_evidence(snapshot)}".rstrip()


def incidents(found: list[Incident], in_full: bool) -> str:
    """Format incidents with the newest last, where a terminal leaves it in view."""
    lines = []
    for incident in reversed(found):
        lines.append(
            f"{incident.time}  {incident.app}[{incident.pid}]  {incident.reason}: {incident.summary}"
        )
        if in_full or incident is found[0]:
            log = ["last log lines:", *incident.log[-(50 if in_full else 10) :]] if incident.log else []
            lines.append(textwrap.indent("\n".join([format_evidence(incident), *log]), "  "))
    return "\n".join(lines) or "no incidents"


def history(events: list[Event]) -> str:
    return "\n".join(table([_HISTORY_COLUMNS, *map(_event_row, events)])) if events else "no history"


def _event_row(event: Event) -> tuple[str, ...]:
    notes = [" ".join(event.summary.split())]
    if event.ended:
        lasted = datetime.fromisoformat(event.ended) - datetime.fromisoformat(event.time)
        notes.append(f"({duration(lasted.total_seconds())}, until {event.ended})")
    notes += [f"(incident {event.incident})"] * bool(event.incident)
    return event.time, event.app, event.kind, event.result or "-", event.commit[:12] or "-", " ".join(notes)
