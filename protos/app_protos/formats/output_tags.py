"""The tag that gives a line of a worker's output its level and call id. Untagged lines are plain output."""

import re

START = "\x1e"
# Stands for a line break inside one record, such as a traceback.
BREAK = "\x1f"
LINE_LIMIT = 16 * 1024

_TAG = re.compile(r"(\w{0,16}) (\w{0,16}) ")


def tag(level: str, call_id: str) -> str:
    return f"{START}{level} {call_id} "


def parse(line: str) -> list[tuple[str, str, str]]:
    """Split a line into records of level, call id and text.

    A line holds several records if one writer began before another had ended its line.
    """
    plain, *tagged = line.split(START, 16)
    records = [("", "", plain)] if plain else []
    for text in tagged:
        match = _TAG.match(text)
        records.append(
            (match[1], match[2], text[match.end() :].replace(BREAK, "\n")) if match else ("", "", text)
        )
    return records
