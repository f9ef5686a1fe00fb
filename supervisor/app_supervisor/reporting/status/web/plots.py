"""Bar plots over time, as SVG. They stretch to fit, so all of their text is HTML beside them."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from app_supervisor.reporting.text import rate
from app_supervisor.routing.figures import SAMPLE_SECONDS, Point
from app_supervisor.text.units import duration

Mark = tuple[str, float]  # a CSS class, and a time on the wall clock

_BARS = 60
_BAR_SECONDS = (5, 10, 15, 30, 60)
_STEP, _HEIGHT = 10, 100  # of one bar, in the SVG's units


class _Measure(NamedTuple):
    title: str
    css_class: str
    of: Callable[[list[Point]], float]  # a bar's value, from the samples that it stands for
    words: Callable[[float], str]


def _mean_rate(points: list[Point]) -> float:
    return sum(one.calls_per_second for one in points) / len(points)


def _failing(points: list[Point]) -> float:
    return sum(one.errors_per_second for one in points) / (sum(one.calls_per_second for one in points) or 1)


_MEASURES = (
    _Measure("Calls", "calls", _mean_rate, rate),
    _Measure("Failing", "failed", _failing, "{:.1%}".format),
    _Measure("Slowest 1%", "latency", lambda points: max(one.latency_p99 for one in points), duration),
)
_STUCK = _Measure(
    "Stuck threads", "failed", lambda points: max(one.stranded for one in points), "{:.0f}".format
)


def spark(points: Sequence[Point]) -> str:
    """A small plot of calls with no text, in which the failed ones are red."""
    if not (top := max((one.calls_per_second for one in points), default=0)):
        return ""
    points = [Point()] * (_BARS - len(points)) + list(points[-_BARS:])
    calls = _bars("calls", [one.calls_per_second for one in points], top)
    return _svg(calls + _bars("failed", [one.errors_per_second for one in points], top))


def plots(points: Sequence[Point], ended_at: float, marks: Iterable[Mark]) -> str:
    """A plot of each measure, with clock times and values. The last point ends at `ended_at`."""
    if not points:
        return ""
    width = next(one for one in _BAR_SECONDS if len(points) * SAMPLE_SECONDS <= one * _BARS)
    start = ((ended_at - SAMPLE_SECONDS / 2) // width + 1 - _BARS) * width
    bars: list[list[Point]] = [[] for _ in range(_BARS)]
    for age, point in enumerate(reversed(points)):
        if (at := int((ended_at - (age + 0.5) * SAMPLE_SECONDS - start) // width)) >= 0:
            bars[at].append(point)
    times = [time.strftime("%H:%M:%S", time.gmtime(start + at * width)) for at in range(_BARS + 1)]
    lines = "".join(
        f'<path class="{css_class}" d="M{min(_BARS, (when - start) / width) * _STEP:.0f} 0V{_HEIGHT}"/>'
        for css_class, when in marks
        if when >= start
    )
    measures = (*_MEASURES, _STUCK) if any(one.stranded for one in points) else _MEASURES
    return f'<div class="plots">{"".join(_figure(one, bars, times, lines) for one in measures)}</div>'


def _figure(measure: _Measure, bars: list[list[Point]], times: list[str], marks: str) -> str:
    has_data = [any(map(any, bar)) for bar in bars]
    values = [measure.of(bar) if has else 0 for bar, has in zip(bars, has_data, strict=True)]
    top = max(values)
    peak = f"peak {measure.words(top)} at {times[values.index(top)]}" if top else "none"
    readings = "|".join(
        f"{when} {measure.words(value) if has else 'no calls'}"
        for when, value, has in zip(times, values, has_data, strict=False)
    )
    axis = "".join(f"<span>{when}</span>" for when in times[:: _BARS // 2])
    return (
        f"<figure><figcaption>{measure.title}: {peak}</figcaption>"
        f'<div data-points="{readings}">{_svg(_bars(measure.css_class, values, top) + marks)}</div>'
        f'<div class="axis">{axis}</div></figure>'
    )


def _bars(css_class: str, values: Sequence[float], top: float) -> str:
    # The smallest bar can still be seen, so that it differs from none.
    moves = "".join(
        f"M{at * _STEP} {_HEIGHT}v-{max(4, _HEIGHT * value / top):.0f}h{_STEP - 1}V{_HEIGHT}"
        for at, value in enumerate(values)
        if value
    )
    return f'<path class="{css_class}" d="{moves}"/>'


def _svg(body: str) -> str:
    box = f'viewBox="0 0 {_BARS * _STEP} {_HEIGHT}" preserveAspectRatio="none"'
    return f'<svg {box} aria-hidden="true">{body}</svg>'
