"""Line plots as SVG. They stretch to fit, so all of their text is HTML beside them."""

from collections.abc import Iterable, Mapping, Sequence

_WIDTH, _HEIGHT = 600, 100
_MOST_POINTS = 180


def plot(lines: Mapping[str, Sequence[float]], marks: Iterable[tuple[str, float]] = ()) -> str:
    """From zero to the largest value. Lines and marks have a CSS class, and a mark its place from 0 to 1."""
    top = max(max(values) for values in lines.values()) or 1
    parts = [f'<path class="{kind}" d="M{place * _WIDTH:.0f} 0V{_HEIGHT}"/>' for kind, place in marks]
    for kind, values in lines.items():
        if any(values) or kind != "failed":
            parts.append(f'<polyline class="{kind}" points="{_points(values, top)}"/>')
    box = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" preserveAspectRatio="none"'
    return f'<svg {box} aria-hidden="true">{"".join(parts)}</svg>'


def _points(values: Sequence[float], top: float) -> str:
    # Each point is the peak of those that it stands for, so that a short spike stays in view.
    step = -(-len(values) // _MOST_POINTS)
    peaks = [max(values[at : at + step]) for at in range(0, len(values), step)]
    peaks *= 2 if len(peaks) == 1 else 1
    return " ".join(
        f"{at * _WIDTH / (len(peaks) - 1):.0f},{_HEIGHT * (1 - value / top):.0f}"
        for at, value in enumerate(peaks)
    )
