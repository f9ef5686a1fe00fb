"""Short chaos runs."""

from chaos import chaos


def test_the_guarantees_hold_through_sixty_faults(tmp_path):
    problems, summary = chaos(tmp_path, faults=60, seed=1)
    assert problems == []
    assert summary["restarts"] > 10
    assert summary["worker_lost"] > 0
    assert summary["whole bodies for slow callers"] > 10
    assert summary["commands started"] > 3
    assert summary["jobs run"] > 1
    assert summary["deploys that ended as they should"] > 0


def test_they_hold_through_upgrades_and_the_loss_of_fronts(tmp_path):
    problems, summary = chaos(tmp_path, faults=50, seed=3, fronts=True)
    assert problems == []
    assert summary["upgrades"] + summary["fronts lost"] > 1
