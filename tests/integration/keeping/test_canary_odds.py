"""How often a canary's verdict is wrong, and what a broken release costs, over many seeds."""

import pytest

from canaries import BROKEN, GOOD, play


def test_at_most_one_of_a_hundred_good_releases_is_turned_down():
    assert sum(play(seed).is_turned_down for seed in range(100)) <= 1


@pytest.mark.parametrize("case", GOOD)
def test_trouble_that_is_not_the_new_releases_doing_seldom_turns_it_down(case):
    assert sum(play(seed, seconds=20, **GOOD[case]).is_turned_down for seed in range(50)) <= 1


@pytest.mark.parametrize("case", BROKEN)
def test_no_broken_release_costs_more_than_ten_calls(case):
    for seed in range(50):
        played = play(seed, **BROKEN[case][1])
        assert played.is_turned_down and played.harmed <= 10, (seed, played)
