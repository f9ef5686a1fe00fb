"""What the commands print for people."""

import time
from datetime import datetime

from app_supervisor.text.units import duration


def table(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def ago(when: str) -> str:
    return f"{duration(max(1, time.time() - datetime.fromisoformat(when).timestamp()))} ago"
