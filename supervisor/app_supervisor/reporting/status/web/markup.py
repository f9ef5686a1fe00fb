"""Small pieces of HTML. Each escapes the text that it is given, except for a `body`."""

import shlex
from collections.abc import Iterable, Sequence
from html import escape


def section(title: str, body: str) -> str:
    return f"<section><h2>{escape(title)}</h2>{body}</section>" if body else ""


def note(text: str) -> str:
    return f'<p class="quiet">{escape(text)}</p>'


def command(words: Sequence[str], apps_file: str) -> str:
    """A command that works as pasted, from any folder."""
    return f"<code>{escape(shlex.join(['supervisor', *words, '--apps', apps_file]))}</code>"


def row(cells: Sequence[object]) -> str:
    name, *rest = (escape(str(cell)) for cell in cells)
    return f'<tr><th scope="row">{name}</th><td>{"</td><td>".join(rest)}</td></tr>'


def headed(heads: Sequence[str], body: str) -> str:
    head = "".join(f'<th scope="col">{escape(text)}</th>' for text in heads)
    return f"<table><thead><tr>{head}</tr></thead>{body}</table>"


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Returns "" if there are no rows."""
    body = "".join(map(row, rows))
    return body and headed(heads, f"<tbody>{body}</tbody>")
