"""Finding the request that failed: the access log, `logs --call`, and figures by route."""

import json
import os
import re
import signal
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness import eventually, failure

SHOP = '[apps.shop]\napp = "shop:app"\ntimeouts = {"/orders/slow" = 0.3}\n'


def access_lines(s, count):
    return eventually(lambda: len(lines := re.findall(r".* status=.*duration.*", s.log())) >= count and lines)


def labels(s, app):
    families = text_string_to_metric_families(s.probes.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.labels.get("app") == app]
    return {sample.labels["handler"] for sample in samples if "handler" in sample.labels and sample.value}


def test_by_default_each_failed_call_logs_one_line_and_nothing_that_its_caller_sent(serve):
    s = serve(SHOP)
    secret = {"headers": {"cookie": "s3cret"}}
    s.call("shop", "fine")
    s.http.get("/shop/orders/s3cret")
    s.http.get("/shop/orders/s3cret?status=404")
    replies = [
        s.http.get("/shop/orders/s3cret?status=503&token=s3cret", **secret),
        s.http.get("/shop/orders/slow?seconds=60", **secret),
        s.http.post("/shop/broken/s3cret", content="s3cret"),
        s.http.post("/shop/refuse"),
    ]
    ids = [reply.headers["call-id"] for reply in replies] + [failure(s.call, "shop", "s3cret").call_id]
    expected = [
        "GET /orders/{id} status=503 reason=server_error",
        "GET /orders/{id} status=504 reason=deadline_exceeded",
        "POST /broken/{id} status=500 reason=server_error",
        "POST refuse status=404 reason=app_error",
        "gRPC (unknown) status=NOT_FOUND reason=unknown_handler",
    ]
    lines = access_lines(s, 5)
    for line, call_id, text in zip(lines, ids, expected, strict=True):
        level = "ERROR  " if "status=5" in text else "INFO   "
        assert re.fullmatch(rf"\S+ {level} shop call={call_id}: {re.escape(text)} duration=[\d.]+s", line)
    assert float(lines[1].rpartition("=")[2].rstrip("s")) >= 0.3
    assert "s3cret" not in s.log()

    found = s.cli("logs", "--call", ids[2]).stdout
    assert "POST /broken/{id} failed" in found and "LookupError" in found and "status=500" in found
    assert all(f"call={ids[2]}" in line for line in found.splitlines())
    assert "looking up an order" in s.cli("logs", "shop", "--call", ids[0].upper()).stdout
    assert s.cli("logs", "--call", "0" * 16).returncode == 1
    assert s.cli("logs", "--call", "nonsense").returncode == 2


def test_calls_that_reach_no_app_are_logged_too(serve):
    s = serve(SHOP, env={"SUPERVISOR_TOKEN": "t" * 32})
    replies = [
        s.http.get("/shop/orders/1"),
        s.http.get("/s3cret/", headers={"authorization": f"Bearer {'t' * 32}"}),
    ]
    error = failure(s.call, "shop", "fine")
    refused, unknown, over_grpc = access_lines(s, 3)
    assert f"call={replies[0].headers['call-id']}: GET (unknown) status=401 reason=unauthenticated" in refused
    assert f"call={replies[1].headers['call-id']}: GET (unknown) status=404 reason=unknown_app" in unknown
    assert f"call={error.call_id}: gRPC (unknown) status=UNAUTHENTICATED" in over_grpc
    assert "status=401" in s.cli("logs", "--call", replies[0].headers["call-id"]).stdout
    assert "s3cret" not in s.log()


def test_a_flood_of_failures_is_counted_and_hides_no_other(serve):
    s = serve(SHOP)
    for _ in range(400):
        s.http.post("/shop/refuse")
    s.http.get("/shop/orders/1?status=500")

    def counts():
        dropped = re.findall(r"(\d+) more lines were dropped: POST refuse", log := s.log())
        return len(re.findall(r"POST refuse .*duration", log)), sum(map(int, dropped))

    eventually(lambda: sum(counts()) == 400 and "status=500" in s.log())
    assert counts()[0] >= 100 and counts()[1] > 0


@pytest.mark.parametrize("form", ["text", "json"])
def test_every_call_can_be_logged_with_its_path_and_client(serve, form):
    s = serve(SHOP, server=f'access_log = "all"\nlog_format = "{form}"')
    reply = s.http.get("/shop/orders/7?token=s3cret", headers={"x-forwarded-for": "192.0.2.7"})
    s.call("shop", "fine")
    host, port = s.listeners["http"].split(":")
    with socket.create_connection((host, int(port))) as raw:
        raw.sendall(b'GET /shop/orders/"\\%0A HTTP/1.1\r\nHost: localhost\r\nX-Forwarded-For: a "b\r\n\r\n')
        raw.recv(1)
    lines, call_id = access_lines(s, 3), reply.headers["call-id"]
    if form == "json":
        first, second, third = map(json.loads, lines)
        assert 0 < first.pop("duration_seconds") < 60 and first.pop("time") and first.pop("message")
        assert first == {
            **{"level": "INFO", "app": "shop", "call_id": call_id, "method": "GET", "status": 200},
            **{"route": "GET /orders/{id}", "reason": "ok", "path": "/shop/orders/7", "client": "192.0.2.7"},
        }
        assert (second["route"], second["status"], second["client"]) == ("fine", "OK", "127.0.0.1")
        assert third["path"] == "/shop/orders/%22%5C%0A"
    else:
        assert lines[0].endswith(" path=/shop/orders/7 client=192.0.2.7")
        assert re.search(r"gRPC fine status=OK reason=ok \S+ path=/shop/fine client=127.0.0.1$", lines[1])
        assert re.search(r" path=/shop/orders/%22%5C%0A client=[^\s\"]+$", lines[2])
        assert lines[0] in s.cli("logs", "--call", call_id).stdout.splitlines()
    assert "s3cret" not in s.log()


def test_the_access_log_can_be_off(serve):
    s = serve(SHOP, server='access_log = "off"')
    s.http.get("/shop/orders/1?status=500")
    s.stop()
    assert "looking up" in s.log() and "status=" not in s.log()


def test_figures_are_by_route_with_the_worst_first(serve):
    s = serve(SHOP)
    for number in range(30):
        s.http.get(f"/shop/made-up-{chr(97 + number % 26) * number}")
        s.http.get(f"/shop/orders/{number}")
    s.http.get("/shop/orders/slow?seconds=60")
    for _ in range(2):
        s.http.post("/shop/broken/1")
    s.call("shop", "fine")
    assert labels(s, "shop") == {"GET /orders/{id}", "POST /broken/{id}", "fine", "(unknown)"}
    assert s.metric("supervisor_calls_total", handler="GET /orders/{id}", code="deadline_exceeded") == 1
    broken, orders, *_ = s.json("status", "shop")["apps"][0]["routes"]
    assert (broken["name"], broken["errors_total"], broken["error_rate"]) == ("POST /broken/{id}", 2, 1)
    slowest = s.metric("supervisor_call_slowest_seconds", handler="GET /orders/{id}")
    assert 0.25 < orders["latency_p99_seconds"] <= slowest
    assert re.search(r"ROUTE .*\nPOST /broken/\{id\} .*100.0%.*\nGET /orders", s.cli("status", "shop").stdout)


@pytest.mark.parametrize("settings", ["", "preload_app = true"])
def test_a_recovered_worker_keeps_the_declared_routes(serve, settings):
    s = serve(f'[apps.one]\napp = "stalling:app"\n{settings}')
    os.kill(pid := s.app("one")["pid"], signal.SIGKILL)
    assert s.replaced("one", pid)["pid"] == s.http.get("/one/orders/7").json()
    assert labels(s, "one") == {"GET /orders/{number}"}


def test_the_paths_of_an_app_with_no_framework_stay_out_of_the_metrics(serve):
    s = serve('[apps.bare]\napp = "shop:bare"')
    assert s.http.get("/bare/items/alice").status_code == 200
    assert labels(s, "bare") == {"(unknown)"}


@pytest.mark.parametrize("site", ["flask_app", "django_asgi", "django_wsgi"])
def test_flask_and_django_are_known_by_route_in_metrics_logs_and_incidents(serve, site):
    s = serve(f'[apps.site]\napp = "sites:{site}"\ntimeouts = {{"/reports" = 1}}\nstrand_timeout = 1')
    assert s.http.get("/site/orders/1").text == "an order"
    found = s.cli("logs", "--call", s.http.get("/site/orders/13").headers["call-id"]).stdout
    assert "LookupError: unlucky" in found and "GET /orders/{id} status=500" in found
    assert s.http.get("/site/reports/sales").status_code == 504
    assert [call["handler"] for call in s.incident("site")["calls"]] == ["GET /reports/{name}"]
    assert labels(s, "site") == {"GET /orders/{id}", "GET /reports/{name}"}
