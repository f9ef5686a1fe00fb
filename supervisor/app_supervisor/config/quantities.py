"""Durations and sizes, as people write them."""

import math
import re

_SECONDS = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("i", 1024), ("ib", 1024))
}


def _quantity(value: object, units: dict[str, float] | dict[str, int], hint: str) -> float:
    amount = math.nan
    if isinstance(value, int | float) and not isinstance(value, bool):
        amount = value
    elif isinstance(value, str) and (
        match := re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([a-z]*)", value.strip().lower())
    ):
        amount = float(match[1]) * units.get(match[2], math.nan)
    if not 0 <= amount < 1 << 53:
        raise ValueError(f"{value!r} is not {hint}")
    return amount


def parse_seconds(value: object) -> float:
    return _quantity(value, _SECONDS, 'a duration: give seconds, or text such as "500ms" or "2m"')


def parse_seconds_or_off(value: object) -> float | None:
    if value is False or str(value).strip().lower() == "off":
        return None
    if not (seconds := _quantity(value, _SECONDS, 'a duration such as 5 or "500ms", nor "off"')):
        raise ValueError('should be greater than 0, or "off"')
    return seconds


def parse_bytes(value: object) -> int:
    return int(_quantity(value, _BYTES, 'a size: give bytes, or text such as "512MiB" or "2GB"'))
