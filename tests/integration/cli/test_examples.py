"""The shipped examples, as the README uses them."""

import contextlib
import re
import shutil
import sys
from pathlib import Path

import grpc
import httpx

from harness import ROOT, background, eventually, failure, free_address
from programs import sh

EXAMPLES = ROOT / "examples"
LISBON = {"text": "Lisbon"}


def test_the_store_hangs_and_its_incident_names_the_line(serve):
    s = serve((EXAMPLES / "store/apps.toml").read_text() + "hang_timeout = 1", directory=EXAMPLES / "store")
    assert s.http.get("/store/stock/tray").status_code == 500

    def ask():
        with contextlib.suppress(httpx.TimeoutException):
            return s.http.get("/store/stock/kettle", timeout=0.3).json()

    eventually(lambda: ask() == 3 and s.app("store")["restarts"])
    assert s.incident("store")["summary"].endswith("they wait in store.py:13 stock, on a lock")

    brief = s.cli("incidents").stdout
    assert re.search(r"^ +/.*/store.py:13 stock$", brief, re.MULTILINE)
    assert re.search(r"\.\.\. \d+ frames in fastapi, starlette", brief)
    assert re.search(r"GET /stock/{item} failed \(and \d+ more lines\)", brief)
    (incident_id,) = re.findall(r"`--id (\S+)` shows it in full", brief)
    in_full = s.cli("incidents", "--id", incident_id).stdout
    assert (" frames in " in in_full, "starlette/routing.py:" in in_full) == (False, True)
    assert ("Traceback" in brief, "Traceback" in in_full) == (False, True)
    assert " frames in " in s.cli("stacks", "store").stdout
    assert " frames in " not in s.cli("stacks", "store", "--all").stdout


def test_the_geocoder_hangs_and_comes_back_while_orders_answers(serve):
    s = serve((EXAMPLES / "apps.toml").read_text(), directory=EXAMPLES)
    old = s.app("geocoder")["pid"]
    assert len(list(s.stream("geocoder", "batch", ["Osaka", "Quito"] * 20, timeout=60))) == 40
    assert failure(s.call, "geocoder", "lookup", {"text": "Atlantis"}, timeout=60).code == "NOT_FOUND"
    assert [order["id"] for order in s.stream("orders", "in_city", "Lisbon")] == [1, 3]
    with s.load("orders", "get", 1):
        s.call("geocoder", "stall", timeout=60)
        calls = [background(failure, s.call, "geocoder", "lookup", LISBON) for _ in range(8)]
        assert {call.result().reason for call in calls} == {"deadline_exceeded"}
        s.replaced("geocoder", old)
    assert s.call("geocoder", "lookup", LISBON, timeout=60) == {"lat": 38.72, "lon": -9.14}
    assert s.incident("geocoder")["summary"].startswith(
        "4 of 4 threads in pool geocode are stranded in geocoder.py"
    )


def test_a_hung_probe_answers_at_its_budget_and_its_slot_comes_back(serve):
    s = serve((EXAMPLES / "preflight/apps.toml").read_text(), directory=EXAMPLES / "preflight")
    for _ in range(3):
        finding = s.call("preflight", "check", {"host": "black-hole", "budget": 0.3})
        assert finding == {"reachable": False, "detail": "no answer within 0.3 s"}
    assert s.incident("preflight")["calls"][0]["labels"] == {"host": "black-hole"}
    eventually(lambda: s.app("preflight")["stranded"] == 0)
    assert s.call("preflight", "check", {"host": "db", "budget": 30})["reachable"]


def test_the_shop_has_a_flask_site_and_a_servicer(serve):
    """Its activity needs a Temporal server, so doors/test_temporal.py runs that."""
    s = serve('[apps.shop]\napp = "shop:app"', directory=EXAMPLES / "shop")
    assert s.http.get("/shop/items/tray").json() == {"name": "tray", "cents": 900}
    with grpc.insecure_channel(s.listeners["grpc"]) as channel:
        assert channel.unary_unary("/shop.v1.Prices/Quote")(b"\n\x04tray") == b"\x08\x84\x07"  # 900


def test_the_club_runs_as_its_readme_says(serve, tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("club"), free_address()
    shutil.copytree(EXAMPLES / "club", folder, dirs_exist_ok=True)
    apps = (folder / "apps.toml").read_text().replace("127.0.0.1:8000", address)
    s = serve(apps, folder=folder, directory=folder)
    env = s.env | {"PATH": f"{Path(sys.executable).parent}:{s.env['PATH']}", "no_proxy": "*"}
    _, lines = re.findall(r"```sh\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    status, join, rules, logs, nightly, run, restart, history = (
        lambda line=line: sh("sh", "-c", line.replace("localhost:8000", address), cwd=folder, env=env)
        for line in lines.splitlines()
    )
    eventually(lambda: status().count("ready") >= 3)
    assert join() == '{"members": 1}'
    assert rules() == "Be kind.\n"
    eventually(lambda: "Subject: Welcome, ada" in logs())
    nightly()
    eventually(lambda: s.app("nightly")["job"]["last_result"] == "succeeded")
    assert "[X] 0001_initial" in run()
    before = {name: s.app(name)["pid"] for name in ("club", "mailer", "redis")}
    assert "No migrations to apply" in restart()
    assert [name for name, pid in before.items() if s.app(name)["pid"] == pid] == ["redis"]
    assert "deploy" in history()
    assert s.incidents() == []
