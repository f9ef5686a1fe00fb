"""Line plots as SVG. They stretch to fit, so all of their text is HTML beside them."""

import math
from collections.abc import Iterable, Mapping, Sequence

_WIDTH, _HEIGHT = 600, 100
_MOST_POINTS = 180


def plot(lines: Mapping[str, Sequence[float]], marks: Iterable[tuple[str, float]] = ()) -> str:
    """Plot `lines`, keyed by CSS class, on a scale from zero. A mark is a CSS class and an x from 0 to 1."""
    top = max(max(values) for values in lines.values()) or 1
    parts = [f'<path class="{kind}" d="M{place * _WIDTH:.0f} 0V{_HEIGHT}"/>' for kind, place in marks]
    for kind, values in lines.items():
        parts.append(f'<path class="{kind}" d="{_line(values, top, skip_zeros=kind == "failed")}"/>')
    box = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" preserveAspectRatio="none"'
    return f'<svg {box} aria-hidden="true">{"".join(parts)}</svg>'


def _line(values: Sequence[float], top: float, skip_zeros: bool) -> str:
    # Each point is the peak of those that it stands for, so that a short spike stays in view.
    step = math.ceil(len(values) / _MOST_POINTS)
    peaks = [max(values[at : at + step]) for at in range(0, len(values), step)]
    peaks *= 2 if len(peaks) == 1 else 1
    moves = []
    for at, value in enumerate(peaks):
        is_drawn = at > 0 and bool(value or peaks[at - 1] or not skip_zeros)
        x, y = at * _WIDTH / (len(peaks) - 1), _HEIGHT * (1 - value / top)
        moves.append(f"{'L' if is_drawn else 'M'}{x:.0f} {y:.0f}")
    return "".join(moves)
