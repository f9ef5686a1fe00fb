"""How a line of a worker's output says its level and its call. Lines without a tag are plain output."""

import re

START = "\x1e"
# Stands for a line break inside one record, such as a traceback.
BREAK = "\x1f"
LINE_LIMIT = 16 * 1024

_TAG = re.compile(r"(\w{0,16}) (\w{0,16}) ")


def tag(level: str, call_id: str) -> str:
    return f"{START}{level} {call_id} "


def parse(line: str) -> list[tuple[str, str, str]]:
    """Level, call id and text. A line holds several if a writer left its own unfinished."""
    plain, *tagged = line.split(START, 16)
    records = [("", "", plain)] if plain else []
    for text in tagged:
        match = _TAG.match(text)
        records.append(
            (match[1], match[2], text[match.end() :].replace(BREAK, "\n")) if match else ("", "", text)
        )
    return records
