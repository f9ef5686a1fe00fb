"""Which side of a canary each client is on."""

from collections import defaultdict

import pytest

from app_supervisor.keeping.deploys.regressions import Side
from app_supervisor.keeping.deploys.sides import ClientAddress, Sides


def share_of(placed):
    return sum(side is Side.NEW for side, _ in placed) / len(placed)


@pytest.mark.parametrize("share", [0.01, 0.1, 0.5, 0.9])
@pytest.mark.parametrize(
    "caller",
    [
        pytest.param(lambda client, call: ClientAddress(f"10.0.{client}", call), id="addresses"),
        pytest.param(
            lambda client, call: ClientAddress(f"10.0.{client}", 1, is_forwarded=True), id="forwarded"
        ),
        pytest.param(lambda client, call: ClientAddress("127.0.0.1", client), id="local connections"),
    ],
)
def test_many_clients_are_shared_out_and_each_stays_on_its_side(share, caller):
    sides, seen = Sides(share, whole_addresses=False), defaultdict(set)
    for call in range(6000):
        seen[call % 300].add(sides.place(caller(call % 300, call)))
    assert {len(placed) for placed in seen.values()} == {1}
    assert share_of([placed.pop() for placed in seen.values()]) == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize("share", [0.02, 0.1, 0.5])
@pytest.mark.parametrize("connections", [1, 2, 4, 10_000])
@pytest.mark.parametrize("address", ["127.0.0.1", "", "10.0.0.5"])
def test_one_address_that_makes_all_the_calls_still_gives_the_canary_its_share(share, connections, address):
    sides = Sides(share, whole_addresses=False)
    placed = [sides.place(ClientAddress(address, call % connections)) for call in range(1500)]
    assert share_of(placed[500:]) == pytest.approx(share, rel=0.25)


@pytest.mark.parametrize(
    ("caller", "whole_addresses"),
    [(ClientAddress("10.0.0.5", 1, is_forwarded=True), False), (ClientAddress("::1", 1), True)],
)
def test_an_address_stays_whole_if_a_proxy_names_it_or_the_app_has_affinity(caller, whole_addresses):
    sides = Sides(0.1, whole_addresses)
    assert len({sides.place(caller._replace(port=call)) for call in range(1000)}) == 1


def test_calls_with_no_client_are_shared_out_whatever_their_order():
    sides = Sides(0.1, whole_addresses=False)
    placed = [sides.place(None) for _ in range(5000)]
    assert all(share_of(placed[route::10]) == pytest.approx(0.1, abs=0.02) for route in range(10))
