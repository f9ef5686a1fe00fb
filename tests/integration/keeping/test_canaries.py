"""`restart --canary`, on real calls."""

import json
import os
import re
import signal
from collections import defaultdict

import pytest

from app_supervisor import CallError
from harness import alive, eventually, run
from releases import Releases, begun, deploys, failed, traffic

CANARY = ("restart", "shop", "--canary")


@pytest.fixture
def releases(tmp_path):
    releases = Releases(tmp_path)
    releases.add("v1")
    return releases


@pytest.fixture
def shop(serve, releases):
    def shop(settings="", app="web", **options):
        return serve(
            f'[apps.shop]\napp = "released:{app}"\n{settings}', directory=releases.current, **options
        )

    return shop


def versions(s):
    return {s.http.get("/shop/").text for _ in range(10)}


def canary_pids(s):
    return [worker["pid"] for worker in s.app("shop")["workers"] if worker["state"] == "canary"]


def test_a_good_release_gets_its_share_of_clients_and_then_takes_over(shop, releases):
    s = shop("workers = 2")
    releases.add("v2")
    with traffic(s) as answers, begun(s, *CANARY, 20, "--for", "10s") as command:
        eventually(lambda: any(answer.text == "v2" for answer in answers))
        first = len(answers)
        during = eventually(lambda: len(answers) > first + 123 and answers[first:])
        assert s.app("shop")["canary"]["total"]["new"]["calls"] > 0
        output = command.communicate()[0]
    assert command.returncode == 0 and "canary passed" in output and "GET /orders/{number}" in output
    assert "left; old " in output, "the figures are shown as it runs"
    seen = defaultdict(set)
    for answer in during:
        seen[answer.client].add(answer.text)
    assert {len(texts) for texts in seen.values()} == {1}
    assert 6 <= list(seen.values()).count({"v2"}) <= 10
    assert not failed(answers) and versions(s) == {"v2"}
    assert [event["result"] for event in deploys(s)] == ["succeeded"]


@pytest.mark.parametrize(
    ("fault", "evidence"),
    [
        ("fails", "failed on the new release (status 500)"),
        ("is gone", "were refused on the new release (status 404)"),
        ("hangs", "hung on the new release"),
        ("crashes", "lost 2 workers (crashed)"),
        ("blocks", "lost 2 workers (unresponsive)"),
    ],
)
def test_a_release_that_breaks_a_route_is_turned_down_within_ten_calls(shop, releases, fault, evidence):
    s = shop("hang_timeout = 2\ntimeout = 4")
    pid = s.app("shop")["pid"]
    releases.add("v2", fault)
    with traffic(s) as answers:
        result = s.cli(*CANARY, 10)
    assert result.returncode == 1 and "GET /orders/{number}" in result.stderr and evidence in result.stderr
    assert 0 < len(failed(answers)) <= 10
    assert s.app("shop")["pid"] == pid and versions(s) == {"v1"}
    assert [event["result"] for event in deploys(s)] == ["turned down"]
    os.kill(pid, signal.SIGKILL)
    s.replaced("shop", pid)
    assert versions(s) == {"v1"}


def test_a_slower_release_is_turned_down_though_no_call_fails(shop, releases):
    s = shop()
    releases.add("v2", "is slow")
    with traffic(s, ["/shop/orders/1"]) as answers:
        result = s.cli(*CANARY, 20, "--for", "3s")
    assert result.returncode == 1 and "were slow" in result.stderr and not failed(answers)


def test_calls_from_one_address_to_undeclared_routes_are_judged_and_their_paths_kept_private(shop, releases):
    s = shop(app="bare")
    releases.add("v2", "fails")
    with traffic(s, clients=0) as answers:
        result = s.cli(*CANARY, 10)
    assert result.returncode == 1 and "GET /orders/*: " in result.stderr and len(failed(answers)) <= 10
    assert "/orders" not in s.probes.get("/").text


def test_handlers_are_judged_on_one_grpc_channel(shop, releases):
    s = shop(app="handlers")
    releases.add("v2", "fails")
    errors = []

    def call():
        try:
            s.call("shop", "version")
        except CallError as error:
            errors.append(error)

    with begun(s, *CANARY, 10) as command:
        eventually(lambda: call() or command.poll() is not None)
        assert command.returncode == 1 and "version: " in command.communicate()[0]
    assert 0 < len(errors) <= 10


def test_an_outage_counts_against_neither_release(shop, releases):
    s = shop()
    releases.add("v2")
    with traffic(s) as answers, begun(s, *CANARY, 30, "--for", "6s") as command:
        eventually(lambda: any(answer.text == "v2" for answer in answers))
        (s.folder / "outage").touch()
        eventually(lambda: len(failed(answers)) > 60)
        (s.folder / "outage").unlink()
        output = command.communicate()[0]
    assert command.returncode == 0 and "canary passed" in output


def test_calls_that_a_dead_canary_never_started_go_to_the_old_release(shop, releases):
    s = shop()
    releases.add("v2")
    with begun(s, *CANARY, 90) as command:
        [canary] = eventually(lambda: canary_pids(s))
        os.kill(canary, signal.SIGSTOP)
        with traffic(s) as answers:
            os.kill(canary, signal.SIGKILL)
            eventually(lambda: any(answer.text == "v2" for answer in answers))
        assert command.poll() is None, "one crash is not yet a verdict"
    assert not failed(answers)


def test_with_too_few_calls_it_takes_over_and_claims_no_pass(shop, releases):
    s = shop()
    releases.add("v2")
    result = s.cli(*CANARY, 10, "--for", "500ms")
    assert result.returncode == 0 and "too few calls" in result.stdout and "pass" not in result.stdout
    assert versions(s) == {"v2"} and "too few calls" in deploys(s)[-1]["summary"]


def test_ctrl_c_calls_it_off_and_other_deploys_are_refused_meanwhile(shop, releases):
    s = shop("preload_app = true")
    pid = s.app("shop")["pid"]
    releases.add("v2")
    with traffic(s) as answers, begun(s, *CANARY, 50) as command:
        [canary] = eventually(lambda: canary_pids(s))
        for other in (("restart", "shop"), (*CANARY, 10), ("rollback", "shop"), ("upgrade",)):
            assert re.search("under way|being deployed", s.cli(*other).stderr)
        command.send_signal(signal.SIGINT)
        assert "called off" in command.communicate()[0] and command.returncode != 0
        assert versions(s) == {"v1"}
        eventually(lambda: not alive(canary))
    assert not failed(answers) and deploys(s)[-1]["result"] == "called off"
    os.kill(pid, signal.SIGKILL)
    s.replaced("shop", pid)
    assert versions(s) == {"v1"}


@pytest.mark.parametrize(
    ("number", "fault", "result", "version"),
    [(signal.SIGHUP, "", "succeeded", "v2"), (signal.SIGKILL, "fails", "turned down", "v1")],
)
def test_a_lost_terminal_leaves_it_to_reach_its_verdict(shop, releases, number, fault, result, version):
    s = shop()
    releases.add("v2", fault)
    with begun(s, *CANARY, 20, "--for", "3s") as command:
        eventually(lambda: canary_pids(s))
        command.send_signal(number)
        command.wait()
    with traffic(s):
        eventually(lambda: not canary_pids(s))
    assert versions(s) == {version} and deploys(s)[-1]["result"] == result


def test_a_lost_front_ends_the_canary_and_the_old_release_serves(shop, releases):
    s = shop()
    releases.add("v2")
    with begun(s, *CANARY, 50) as command:
        [canary] = eventually(lambda: canary_pids(s))
        s.front.kill()
        assert command.wait() != 0
    s.incident("(front)")
    assert versions(s) == {"v1"} and not alive(canary)


@pytest.mark.parametrize(
    ("table", "why"),
    [
        ('app = "released:web"\nexclusive = true', "exclusive"),
        ('command = ["sleep", "600"]', "a command or a job"),
        ('command = ["true"]\nschedule = "0 3 1 1 *"', "a command or a job"),
    ],
)
def test_what_cannot_have_a_canary_is_refused_and_left_alone(serve, releases, table, why):
    s = serve(f"[apps.shop]\n{table}", directory=releases.current)
    pid = s.app("shop")["pid"]
    result = s.cli(*CANARY, 10)
    assert result.returncode != 0 and why in result.stderr and s.app("shop")["pid"] == pid


def test_a_fleet_is_deployed_host_by_host_and_stops_at_the_first_that_turns_it_down(shop, releases):
    token = {"SUPERVISOR_ADMIN_TOKEN": "sesame"}
    fleet = [shop(server='admin = "127.0.0.1:0"', env=token) for _ in range(2)]
    admins = [word for s in fleet for word in ("--admin", s.listeners["admin"])]

    def command(*arguments):
        return run(*arguments, *admins, "--json", env=os.environ | token)

    releases.add("v2", "fails")
    with traffic(fleet[0]):
        result = command(*CANARY, 10)
    assert result.returncode == 1 and "0 of 2 hosts" in result.stdout + result.stderr
    assert not deploys(fleet[1])
    releases.add("v3")
    assert len(json.loads(command(*CANARY, 10, "--for", "500ms").stdout)["hosts"]) == 2
    assert [versions(s) for s in fleet] == [{"v3"}] * 2
    assert command("rollback", "shop").returncode == 0
    assert [versions(s) for s in fleet] == [{"v1"}] * 2
    assert command("history", "shop").stdout.count('"rollback"') == 2
