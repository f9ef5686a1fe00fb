"""Stacks, incidents and history."""

import textwrap
from datetime import datetime

from app_protos.admin_pb2 import Event
from app_protos.report_pb2 import Incident
from app_supervisor.cli.output import table
from app_supervisor.reporting.text import format_evidence
from app_supervisor.text.units import counted, duration

_HISTORY_COLUMNS = ("TIME", "APP", "KIND", "RESULT", "COMMIT", "WHAT")


def stacks(snapshot: Incident, in_full: bool) -> str:
    heading = f"{snapshot.app}, pid {snapshot.pid}: {snapshot.summary}"
    return "\n".join([heading, *format_evidence(snapshot, in_full).splitlines()])


def incidents(found: list[Incident], in_full: bool) -> str:
    """Format incidents with the newest last, where a terminal leaves it in view."""
    lines = []
    for incident in reversed(found):
        lines.append(
            f"{incident.time}  {incident.app}[{incident.pid}]  {incident.reason}: {incident.summary}"
        )
        if in_full or incident is found[0]:
            details = format_evidence(incident, in_full).splitlines()
            if incident.log:
                log = incident.log[-50:] if in_full else map(_first_line, incident.log[-10:])
                details += ["last log lines:", *log]
            if not in_full:
                details.append(f"`--id {incident.id}` shows it in full")
            if details:
                lines.append(textwrap.indent("\n".join(details), "  "))
    return "\n".join(lines) or "no incidents"


def _first_line(record: str) -> str:
    first, *rest = record.split("\n")
    return f"{first} (and {counted(len(rest), 'more line')})" if rest else first


def history(events: list[Event]) -> str:
    return "\n".join(table([_HISTORY_COLUMNS, *map(_event_row, events)])) if events else "no history"


def _event_row(event: Event) -> tuple[str, ...]:
    notes = [" ".join(event.summary.split())]
    if event.ended:
        lasted = datetime.fromisoformat(event.ended) - datetime.fromisoformat(event.time)
        notes.append(f"({duration(lasted.total_seconds())}, until {event.ended})")
    notes += [f"(incident {event.incident})"] * bool(event.incident)
    return event.time, event.app, event.kind, event.result or "-", event.commit[:12] or "-", " ".join(notes)
