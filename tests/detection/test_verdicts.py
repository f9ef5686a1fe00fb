"""Which facts about a worker lead to its replacement."""

import pytest

from app_supervisor.config.settings import AppSettings
from app_supervisor.detection.verdicts import Facts, judge

SETTINGS = AppSettings.model_validate({"app": "a:b", "max_memory": 100}, context=".")


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        (Facts(silent=9.9, wedged=9.9, key_blocked=9.9, oldest_strand=299, memory=100), None),
        (Facts(silent=10, has_wanted_call=True), ("unresponsive", True)),
        (Facts(silent=10, using_cpu=True), ("unresponsive", True)),
        (Facts(silent=59, using_cpu=True, has_wanted_call=True), ("unresponsive", False)),
        (Facts(silent=60, using_cpu=True, has_wanted_call=True), ("unresponsive", True)),
        (Facts(wedged=10), ("stranded", False)),
        (Facts(wedged=10, oldest_strand=300, left_to_trial=True), None),
        (Facts(overdue_background="poll is late"), ("stalled", False)),
        (Facts(key_blocked=10), ("stranded", False)),
        (Facts(oldest_strand=300), ("stranded", False)),
        (Facts(wedged=30, silent=10), ("unresponsive", True)),
        (Facts(memory=101), ("memory", True)),
        (Facts(memory=101, has_wanted_call=True), ("memory", False)),
        (Facts(memory=101, has_wanted_call=True, over_memory=2), ("memory", True)),
        (Facts(memory=200, has_wanted_call=True, silent=11, using_cpu=True), ("memory", True)),
    ],
)
def test_verdicts(facts, expected):
    verdict = judge(facts, SETTINGS)
    assert (verdict and (verdict.reason, verdict.kill)) == expected
