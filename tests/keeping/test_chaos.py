"""A short chaos run, and proof that its checker sees a broken guarantee."""

import sys

from chaos import chaos

PLANTED = """
from app_supervisor.cli import main
from app_supervisor.doors.net.http1 import Http1Exchange
from app_supervisor.routing.call import Call
from app_supervisor.routing.keys import Keys
Call.may_run_again = property(lambda call: not call.began_at and not call.ran_before)
Keys.take = lambda *_: True
Keys.leave = lambda *_: None
Http1Exchange.on_half_close = lambda exchange: exchange.started and exchange.end()
main()
"""


def test_the_guarantees_hold_through_sixty_faults(tmp_path):
    problems, summary = chaos(tmp_path, faults=60, seed=1)
    assert problems == []
    assert summary["restarts"] > 10
    assert summary["worker_lost"] > 0
    assert summary["whole bodies for slow callers"] > 10


def test_they_hold_through_upgrades_and_the_loss_of_fronts(tmp_path):
    problems, summary = chaos(tmp_path, faults=50, seed=3, fronts=True)
    assert problems == []
    assert summary["upgrades"] + summary["fronts lost"] > 1


def test_the_checker_catches_planted_bugs(tmp_path):
    problems, _ = chaos(tmp_path, faults=30, seed=2, command=[sys.executable, "-c", PLANTED, "serve"])
    assert any("was repeated" in problem for problem in problems)
    assert any("overlapped another on its key" in problem for problem in problems)
    assert any("looked whole" in problem for problem in problems)
