"""Each kind of problem is told alike by `status`, the status page and the metrics."""

import contextlib
import html
import re

import httpx
from prometheus_client.parser import text_string_to_metric_families

from harness import ROOT, background, eventually, failure

SHOP = '[apps.shop]\napp = "shop:app"\n'
SAMPLE = '[apps.one]\napp = "sample:app"\n'


def shown(s, name):
    """The app's problem as the metrics, `status` and the page each have it."""
    families = text_string_to_metric_families(s.probes.get("/metrics").text)
    samples = next(family.samples for family in families if family.name == "supervisor_app_problem")
    (kind,) = (one.labels["kind"] * int(one.value) for one in samples if one.labels["app"] == name)
    page = s.probes.get("/").text
    sentence = re.search(rf'id="app-{name}".*?class="problem">(.*?)</span>', page)[1]
    assert not (sentence and "All apps are well" in page)
    sentence = html.unescape(re.sub("</?code>", "`", sentence))
    assert "`" not in sentence or f" --apps {s.file}`" in sentence
    return kind, s.app(name)["problem"], sentence.replace(f" --apps {s.file}", "")


def expect(s, name, kind, words, command):
    def all_agree():
        found, *sentences = shown(s, name)
        return found == kind and all(re.search(f"{words}.*`supervisor {command}`", one) for one in sentences)

    eventually(all_agree)
    assert s.app(name)["problem_since"] and s.metric(
        "supervisor_app_problem_start_timestamp_seconds", app=name
    )


def is_well(s, name):
    return shown(s, name) == ("", "", "")


def test_the_readme_hang_is_a_problem_while_it_lasts_and_a_replacement_after(serve):
    s = serve((ROOT / "examples/apps.toml").read_text(), directory=ROOT / "examples")
    assert is_well(s, "geocoder") and "<title>All apps are well" in s.probes.get("/").text
    s.call("geocoder", "stall", timeout=60)
    for _ in range(2):
        failure(s.call, "geocoder", "lookup", {"text": "Lisbon"})
    eventually(lambda: all(shown(s, "geocoder")))
    for call in [background(s.http.post, "/geocoder/lookup", json={"text": "Osaka"}) for _ in range(6)]:
        call.result()
    eventually(lambda: s.app("geocoder")["restarts"])
    for _ in range(20):
        s.call("geocoder", "lookup", {"text": "Lisbon"}, timeout=60)
    expect(s, "geocoder", "replaced", r"replaced \d+ s ago: its (threads|calls)", "incidents geocoder")
    page = s.probes.get("/?open=geocoder").text
    assert "1 of 2 apps need attention" in page and "geocoder.py" not in page and is_well(s, "orders")


def test_stuck_threads(serve):
    s = serve(f"{SAMPLE}pools = {{driver = 4}}\nhang_timeout = 600")
    s.strand(2)
    expect(s, "one", "pool_full", "2 of the 4 threads in pool driver are stuck", "stacks one")
    s.open_gate("stuck")
    eventually(lambda: is_well(s, "one"))


def test_a_crash_loop_until_a_deploy(serve):
    s = serve(SHOP)
    for count in (1, 2, 3):
        failure(s.call, "shop", "crash")
        eventually(lambda count=count: s.app("shop")["restarts"] == count)
    expect(s, "shop", "crash_loop", "3 times in .* because it crashed", "incidents shop")
    s.restart("shop")
    eventually(lambda: is_well(s, "shop"))


def test_most_calls_failing_but_not_those_that_the_app_refuses(serve):
    s = serve(SHOP)
    for _ in range(9):
        s.http.post("/shop/refuse")
        s.http.get("/shop/orders/1?status=404")
    assert is_well(s, "shop")
    for _ in range(20):  # as many as the sentence always covers, wherever a sample ends
        s.http.post("/shop/broken/1")
    expect(s, "shop", "failing", r"20 of its last \d+ calls failed", "logs shop")
    for _ in range(50):
        s.call("shop", "fine")
    expect(s, "shop", "failing", r"20 of the last 20 calls to POST /broken/\{id\} failed", "logs shop")
    assert "own text" not in s.probes.get("/?open=shop").text


def test_an_app_that_says_it_is_unavailable_is_failing(serve):
    s = serve(SHOP)
    for _ in range(3):
        failure(s.call, "shop", "unavailable")
    expect(s, "shop", "failing", "3 of its last 3 calls failed", "logs shop")
    eventually(lambda: re.search("ERROR .* unavailable status=UNAVAILABLE", s.log()))


def test_a_stop(serve):
    s = serve(SHOP)
    s.cli("stop", "shop")
    expect(s, "shop", "stopped", "it is stopped", "start shop")
    assert "shop: it is stopped" in s.cli("status").stdout
    s.cli("start", "shop")
    assert is_well(s, "shop")


def test_a_failed_start_a_failed_deploy_and_a_slow_one(serve, tmp_path):
    good, bad = "from app_worker import App\napp = App()", "raise ValueError('an error of its own')"
    (source := tmp_path / "changing.py").write_text(bad)
    s = serve('[apps.one]\napp = "changing:app"\nstart_timeout = 10', directory=tmp_path)
    expect(s, "one", "start_failed", "it fails to start", "status one")
    assert (
        "of its own" in s.cli("status", "one").stdout and "of its own" not in s.probes.get("/?open=one").text
    )
    source.write_text(good)
    eventually(lambda: is_well(s, "one"))
    source.write_text(bad)
    assert s.cli("restart", "one").returncode == 1
    expect(s, "one", "deploy_failed", "its last deploy failed", "status one")
    assert "deploy failed</b>" in s.probes.get("/?open=one").text
    source.write_text("import time\ntime.sleep(600)")
    background(s.cli, "restart", "one")
    expect(s, "one", "slow_start", "has been starting for", "logs one")


def test_an_outage_names_the_line_to_admins_only(serve):
    s = serve(f"{SHOP}hang_timeout = 1")
    for _ in range(3):  # so that it is known as quick, even if its first answer is slow
        s.http.get("/shop/orders/1")

    def keep_calling():
        with contextlib.suppress(httpx.TimeoutException):
            s.http.get("/shop/orders/1?seconds=600", timeout=0.2)
        return re.search(r"shop\.py:\d+.*no better", s.app("shop")["problem"])

    eventually(keep_calling)
    kind, _, on_page = shown(s, "shop")
    assert kind == "dependency" and re.search(r"GET /orders/\{id\} .*did no better", on_page)
    eventually(
        lambda: any(one["routes"] and "shop.py" in one["summary"] for one in s.json("history", "shop"))
    )
    page = s.probes.get("/?open=shop").text
    assert "shop.py" not in page and "problem ongoing</b>" in page and ">stalled</span>" in page


def test_every_route_concerned_is_named_in_the_sentence_and_the_metrics(serve):
    s = serve(SHOP)
    for _ in range(5):
        s.http.post("/shop/broken/1")
        s.http.get("/shop/orders/1?status=500")
        failure(s.call, "shop", "unavailable")
    routes = {"POST /broken/{id}", "GET /orders/{id}", "unavailable"}
    for route in routes:
        expect(s, "shop", "failing", re.escape(route), "logs shop")
        assert s.metric("supervisor_route_problem", handler=route, kind="failing") == 1
    (app,) = s.json("status", "shop")["apps"]
    assert {one["name"] for one in app["routes"] if one["problem_since"]} == routes


def test_a_failed_job_is_a_problem_until_a_run_succeeds(serve, tmp_path):
    job = '[apps.job]\ncommand = ["cat", "an-input"]\nschedule = "0 3 29 2 *"'
    s = serve(job, directory=tmp_path)
    assert is_well(s, "job") and s.metric("supervisor_app_up") == 1
    assert s.metric("supervisor_job_last_success_timestamp_seconds") == 0
    s.cli("start", "job")
    expect(s, "job", "job_failed", "its last run failed: .*exited with code 1", "incidents job")
    page = s.probes.get("/?open=job").text
    assert "last run failed at" in page and "next run at Feb 2" in page and "an-input" not in page
    assert f"incidents job --id {s.incident('job')['id']}" in page
    (tmp_path / "an-input").touch()
    s.cli("start", "job")
    eventually(lambda: is_well(s, "job"))
    assert s.metric("supervisor_job_last_success_timestamp_seconds") > 0


def test_a_canary_is_on_the_page_and_a_rollback_is_a_problem_until_the_next_deploy(serve):
    s = serve(SHOP)
    canary = background(s.cli, "restart", "shop", "--canary", "50", "--for", "6")

    def shows_the_canary():
        s.http.get("/shop/orders/1")
        page = s.probes.get("/?open=shop").text
        return "its canary has 50% of the calls" in page and "GET /orders/{id}</th><td>old" in page

    eventually(shows_the_canary)
    canary.result()
    s.restart("shop")
    assert s.cli("rollback", "shop").returncode == 0
    expect(s, "shop", "rolled_back", "other code, which a full restart would load", "history shop")
    s.restart("shop")
    assert is_well(s, "shop")


def test_an_idle_app_is_well(serve):
    s = serve(f"{SAMPLE}idle_timeout = 600\nrequired = false")
    assert s.app("one")["state"] == "idle" and is_well(s, "one")
