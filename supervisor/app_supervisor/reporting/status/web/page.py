"""The whole page, with a row for each app. Its script asks for it again to keep it up to date."""

import hashlib
import time
from base64 import b64encode
from collections.abc import Container, Iterable
from html import escape
from importlib.resources import files
from string import Template

from app_protos.transport import turns
from app_supervisor.keeping.view import View
from app_supervisor.reporting.status.app_status import measure
from app_supervisor.reporting.status.problems.diagnosis import SHUTTING_DOWN, diagnose
from app_supervisor.reporting.status.web.details import details
from app_supervisor.reporting.status.web.summary import filter_words, severity, summary
from app_supervisor.reporting.text import clock

_PAGE, _STYLE, _SCRIPT = (
    files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
)


def _digest(text: str) -> str:
    return b64encode(hashlib.sha256(text.encode()).digest()).decode()


_VERSION = _digest(_PAGE + _STYLE + _SCRIPT)  # an open page reloads itself when this changes
_POLICY = (
    f"default-src 'none'; script-src 'sha256-{_digest(_SCRIPT)}'; style-src 'sha256-{_digest(_STYLE)}'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
HEADERS = (
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-store"),
)


async def render(views: Iterable[View], opened: Container[str], apps_file: str) -> bytes:
    """Render the page. Only the apps in `opened` get details, so that the page stays small for many apps."""
    rows: dict[str, list[str]] = {"critical": [], "warning": [], "": []}
    is_shutting_down = False
    for view in views:
        name, app, diagnosis = escape(view.name), measure(view), diagnose(view)
        is_shutting_down |= bool(diagnosis and diagnosis.first.kind == SHUTTING_DOWN)
        level, is_open = severity(diagnosis), view.name in opened
        top = summary(view, app, diagnosis, apps_file)
        link = f'<a href="?open={name}">Show details</a>'
        more = await details(view, app, diagnosis, apps_file) if is_open else link
        rows[level].append(
            f'<li id="app-{name}" class="{level and "is-" + level}" '
            f'data-words="{escape(filter_words(view, diagnosis))}">'
            f'<details{" open" * is_open}>{top}<div class="more">{more}</div></details></li>'
        )
        await turns.wait(turns.REPORTS)
    sick = rows["critical"] + rows["warning"]
    fields = {
        "headline": _headline(len(sick), len(sick) + len(rows[""]), is_shutting_down),
        "mood": next(level for level in rows if rows[level] or not level) or "well",
        "time": clock(time.time()),
        "sick": "".join(sick),
        "rest": "".join(rows[""]),
    }
    page = Template(_PAGE).substitute(fields, version=_VERSION, style=_STYLE, script=_SCRIPT)
    return page.encode(errors="replace")


def _headline(sick: int, count: int, is_shutting_down: bool) -> str:
    if is_shutting_down:
        return "The supervisor is shutting down"
    return f"{sick:,} of {count:,} apps need attention" if sick else "All apps are well"
