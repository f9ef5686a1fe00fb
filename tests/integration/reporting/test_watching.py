"""What people watch it with: a browser, Prometheus and Grafana's queries."""

import json
import re
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from harness import ROOT, background, eventually, failure, free_port
from programs import server, sh

PROMETHEUS = ROOT / "deploy/prometheus"


@pytest.fixture
def example(serve):
    return serve((ROOT / "examples/apps.toml").read_text(), directory=ROOT / "examples")


def hang_the_geocoder(s):
    old = s.app("geocoder")["pid"]
    s.call("geocoder", "stall", timeout=60)
    for call in [background(failure, s.call, "geocoder", "lookup", {"text": "Osaka"}) for _ in range(8)]:
        call.result()
    s.replaced("geocoder", old)


def test_promtool_accepts_the_metrics_the_rules_and_their_tests(example):
    hang_the_geocoder(example)
    sh("promtool", "check", "metrics", input=example.probes.get("/metrics").text)
    sh("promtool", "check", "config", PROMETHEUS / "prometheus.yml")
    sh("promtool", "test", "rules", PROMETHEUS / "alerts_test.yml")
    rules, cases = ((PROMETHEUS / name).read_text() for name in ("alerts.yml", "alerts_test.yml"))
    assert re.findall(r"alert: (\w+)", rules) == re.findall(r"alertname: (\w+)", cases)
    for name in re.findall(r"supervisor_\w+", rules):
        assert example.metric(name) is not None


def test_every_query_of_the_dashboard_finds_data(example, tmp_path):
    config = (PROMETHEUS / "prometheus.yml").read_text().replace("15s", "250ms")
    config = config.replace("supervisor:9464", example.listeners["metrics"])
    (tmp_path / "prometheus.yml").write_text(config.replace("alerts.yml", str(PROMETHEUS / "alerts.yml")))
    address = f"127.0.0.1:{(port := free_port())}"
    flags = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
    with server("prometheus", *flags, f"--web.listen-address={address}", port=port):

        def found(query):
            query = query.replace("$app", ".*").replace("$__rate_interval", "2m")
            reply = httpx.get(f"http://{address}/api/v1/query", params={"query": query}, trust_env=False)
            assert reply.status_code in (200, 503), reply.text
            results = reply.json()["data"]["result"] if reply.is_success else []
            return [result for result in results if result["value"][1] != "NaN"]

        eventually(lambda: found("supervisor_app_up"))
        with example.load("orders", "get"):
            hang_the_geocoder(example)
        panels = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())["panels"]
        for target in (target for panel in panels for target in panel["targets"]):
            result, *_ = eventually(lambda target=target: found(target["expr"]))
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= result["metric"].keys()


def test_the_webhook_of_the_docs_gets_each_incident(serve):
    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            reports.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    reports, docs = [], (ROOT / "docs/operating.md").read_text()
    with HTTPServer(("127.0.0.1", 0), Hook) as hook:
        setting = re.search(r"on_incident = \[.*?\]", docs, re.DOTALL)[0]
        setting = re.sub(r"https://[^\"]+", f"http://127.0.0.1:{hook.server_port}/", setting)
        s = serve('[apps.shop]\napp = "shop:app"', server=setting, env={"NO_PROXY": "*", "no_proxy": "*"})
        failure(s.call, "shop", "crash")
        hook.handle_request()
    assert reports == [s.incident("shop")]
