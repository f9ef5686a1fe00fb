"""The history of a real supervisor, as `supervisor history` and the page give it."""

import html
import json
import re
import shlex
import shutil

from harness import APPS, eventually, failure, run
from releases import commit

SHOP = '[apps.shop]\napp = "shop:app"\n'
ORDERS = "GET /orders/{id}"


def history(s, kind):
    return [event for event in s.json("history", "shop") if event["kind"] == kind]


def fail_orders(s):
    for _ in range(10):
        s.http.get("/shop/orders/1?status=500")


def test_a_problem_that_nobody_looks_at_has_its_route_start_and_end(serve):
    s = serve(SHOP)
    fail_orders(s)
    stored = s.folder / ".supervisor/history/shop.json"

    def problems():
        return [one for one in json.loads(stored.read_text()) if one["kind"] == "problem"]

    def has_ended():
        s.http.get("/shop/orders/1")
        return problems()[0]["ended"]

    eventually(lambda: stored.exists() and problems())
    eventually(has_ended, timeout=120)
    (problem,) = history(s, "problem")
    assert problem["routes"] == [ORDERS] and problem["time"] <= problem["ended"]
    assert f"10 calls to {ORDERS} failed" in problem["summary"]
    assert problem["summary"] in s.probes.get("/?open=shop").text


def test_it_outlives_each_front_and_an_old_incident_opens_as_pasted(serve, tmp_path):
    (folder := tmp_path / "it's here").mkdir()
    (code := tmp_path / "code").mkdir()
    shutil.copy(APPS / "shop.py", code)
    head = commit(code)
    s = serve(SHOP, folder=folder, directory=code)
    s.may_log_front_stacks = True
    failure(s.call, "shop", "crash")
    incident = s.incident("shop")
    s.restart("shop")
    for command in ("stop", "start"):
        s.cli(command, "shop")
    eventually(lambda: history(s, "start")[-1]["commit"] == head)  # it is added once git has answered
    before = s.json("history", "shop")
    assert {"replacement", "deploy", "stop", "start"} <= {event["kind"] for event in before}

    s.upgrade()
    eventually(lambda: len(s.fronts()) == 1)
    s.front.kill()
    s.incident("(front)")
    s.stop()
    s = serve(SHOP, folder=folder, directory=code)
    assert s.json("history", "shop")[: len(before)] == before
    (command,) = re.findall("<code>(supervisor incidents .*?)</code>", s.probes.get("/?open=shop").text)
    shown = run(*shlex.split(html.unescape(command))[1:], cwd="/", env=s.env)
    assert incident["summary"] in shown.stdout


def test_a_problem_keeps_its_start_through_an_upgrade(serve):
    s = serve(f'{SHOP}[apps.other]\napp = "shop:app"')
    s.cli("stop", "other")
    fail_orders(s)
    (problem,) = eventually(lambda: history(s, "problem"))
    starts = [app["problem_since"] for app in s.status()["apps"]]
    s.upgrade()
    eventually(lambda: len(s.fronts()) == 1)
    fail_orders(s)
    eventually(lambda: [app["problem_since"] for app in s.json("status")["apps"]] == starts)
    assert [(one["time"], one["result"]) for one in history(s, "problem")] == [(problem["time"], "ongoing")]
