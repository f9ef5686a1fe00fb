"""An app's history on the page."""

from collections import Counter
from collections.abc import Sequence
from html import escape

from app_supervisor.keeping.history import EntryKind, HistoryEntry
from app_supervisor.reporting.events import FAULTS, public_summary, result
from app_supervisor.reporting.status.web import markup
from app_supervisor.reporting.status.web.plots import Mark
from app_supervisor.reporting.text import clock
from app_supervisor.text.units import duration

_MOST_ALIKE = 5  # of one kind, reason and result
_MOST = 30


def timeline(app: str, entries: Sequence[HistoryEntry], apps_file: str) -> str:
    counts, shown = Counter[tuple[str, str, str]](), []
    for entry in reversed(entries):
        counts[group := (entry.kind, entry.reason, entry.result)] += 1
        if counts[group] <= _MOST_ALIKE:
            shown.append(entry)
    if not (shown := shown[:_MOST]):
        return markup.note("Nothing so far.")
    body = f"<ol>{''.join(_item(app, entry, apps_file) for entry in shown)}</ol>"
    if more := len(entries) - len(shown):
        body += f'<p class="quiet">And {more} more: {markup.command(["history", app], apps_file)}</p>'
    return body


def marks(entries: Sequence[HistoryEntry]) -> list[Mark]:
    """The dashed lines on an app's plots."""
    deploys = [("deploy", one.time) for one in entries if one.kind in (EntryKind.DEPLOY, EntryKind.ROLLBACK)]
    faults = [
        ("fault", one.time) for one in entries if one.kind == EntryKind.REPLACEMENT and one.reason in FAULTS
    ]
    return deploys[-_MOST:] + faults[-_MOST:]


def _item(app: str, entry: HistoryEntry, apps_file: str) -> str:
    when = clock(entry.time)
    if entry.ended is None:
        when = f"since {when}"
    elif entry.ended - entry.time >= 1:
        when = f"{when} to {clock(entry.ended)}, {duration(entry.ended - entry.time)}"
    commit = f" (commit {entry.commit[:12]})" if entry.commit else ""
    summary = f": {text}" if (text := public_summary(entry)) else ""
    body = f"<b>{escape(f'{entry.kind} {result(entry)}'.strip())}</b>{escape(summary + commit)}"
    if entry.incident:
        body += f"; run {markup.command(['incidents', app, '--id', entry.incident], apps_file)}"
    return f'<li id="entry.{escape(entry.id)}"><time>{when}</time> {body}</li>'
