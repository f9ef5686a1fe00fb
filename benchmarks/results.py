"""A comparison, and how the results are shown."""

import math
from collections.abc import Callable, Sequence
from html import escape
from statistics import median
from typing import NamedTuple

REPEATS = 5
HEAD = "| Work | Ours | Peer | The peer is | Advantage | Target |\n|---|---|---|---|---|---|"


class Row(NamedTuple):
    work: str
    unit: str
    ours: Sequence[float]
    peer: Sequence[float] = ()
    peer_name: str = ""
    target: float = 0  # the least advantage that meets it

    @property
    def advantage(self) -> float:
        """Above 1, we are better: by a higher rate, or by less of anything else."""
        ratio = median(self.ours) / median(self.peer)
        return ratio if self.unit.endswith("/s") else 1 / ratio

    def __str__(self) -> str:
        advantage = f"{self.advantage:.2f}x" if self.peer else ""
        target = (
            f"{self.target:.3g}x, {'met' if self.advantage >= self.target else '**missed**'}"
            if self.target
            else ""
        )
        cells = [
            self.work,
            self._figure(self.ours),
            self._figure(self.peer),
            self.peer_name,
            advantage,
            target,
        ]
        return f"| {' | '.join(cells)} |"

    def _figure(self, runs: Sequence[float]) -> str:
        return (
            f"{_short(median(runs))} {self.unit} ({_short(min(runs))} to {_short(max(runs))})" if runs else ""
        )


def _short(number: float) -> str:
    return f"{float(f'{number:.3g}'):,g}"


def compare(
    work: str,
    unit: str,
    ours: Callable[[], float],
    peer: Callable[[], float],
    peer_name: str,
    target: float = 0,
    repeats: int = REPEATS,
) -> Row:
    """They take turns, so that a change in the machine's mood falls on both."""
    our_runs, their_runs = zip(*((ours(), peer()) for _ in range(repeats)), strict=True)
    return Row(work, unit, our_runs, their_runs, peer_name, target)


def chart(rows: Sequence[Row]) -> str:
    """An SVG of the advantage in each row that has a target, on a log scale."""
    rows = [row for row in rows if row.target]
    height = 22 * len(rows) + 50

    def across(ratio: float) -> float:
        return round(560 + 50 * math.log2(min(max(ratio, 1 / 8), 32)))

    parts = [f'<rect width="870" height="{height}" fill="white"/>']
    parts.append('<text x="10" y="18">Times better than the peer. A black mark is the target.</text>')
    for ratio in (0.25, 0.5, 1, 2, 4, 8, 16):
        parts.append(f'<path d="M{across(ratio)} 28V{height - 20}" stroke="#ddd"/>')
        parts.append(f'<text x="{across(ratio)}" y="{height - 6}" text-anchor="middle">{ratio}x</text>')
    for index, row in enumerate(rows):
        y, colour = 40 + 22 * index, "#2b8a3e" if row.advantage >= row.target else "#d9480f"
        parts += [
            f'<text x="10" y="{y + 4}">{escape(row.work.replace("`", ""))}</text>',
            f'<path d="M{across(1)} {y}H{across(row.advantage)}" stroke="{colour}" stroke-width="14"/>',
            f'<path d="M{across(row.target)} {y - 9}v18" stroke="black" stroke-width="2"/>',
            f'<text x="862" y="{y + 4}" text-anchor="end" fill="{colour}">{row.advantage:.2f}x</text>',
        ]
    frame = f'xmlns="http://www.w3.org/2000/svg" width="870" height="{height}"'
    frame += ' font-family="sans-serif" font-size="13"'
    return "\n".join([f"<svg {frame}>", *parts, "</svg>\n"])
