"""The Temporal door, against a real server."""

import concurrent.futures
import functools
import uuid
from datetime import timedelta

import pytest
from google.protobuf.timestamp_pb2 import Timestamp
from temporalio.client import WorkflowFailureError

import certificates
from harness import APPS, ROOT, alive, background, eventually, free_port
from programs import OWN_APPS, server
from workflows import Workflows, cause, temporal_server


@pytest.fixture(scope="module")
def port():
    return free_port()


@pytest.fixture(scope="module")
def flows(port, tmp_path_factory):
    with (
        temporal_server(port, tmp_path_factory.mktemp("temporal") / "db"),
        Workflows(port).running() as flows,
    ):
        yield flows


@pytest.fixture
def queue():
    return uuid.uuid4().hex


@pytest.fixture
def polling(serve, port, queue):
    def polling(settings="", app="app", port=port, temporal="", env=None):
        tables = f'[temporal]\naddress = "127.0.0.1:{port}"\n{temporal}\n'
        tables += f'[apps.one]\napp = "activities:{app}"\ntask_queue = "{queue}"\n{settings}'
        return serve(tables, directory=OWN_APPS, env={"PYTHONPATH": str(APPS), **(env or {})})

    return polling


@pytest.fixture
def run(flows, queue):
    return functools.partial(flows.run, queue=queue)


def test_payloads_and_errors(polling, run):
    s = polling()
    assert run("double", 21) == 42
    assert run("raw", b"abc") == b"cba"
    assert run("tick", Timestamp(seconds=1), result_type=Timestamp) == Timestamp(seconds=2)
    assert run("resume") == {"done": 3}
    for arguments in (["x"], [1, 2]):
        error = cause(run, "double", *arguments)
        assert (error.type, error.non_retryable) == ("invalid_request", True)
    for retryable, runs in ((False, 1), (True, 3)):
        assert cause(run, "refuse", retryable, attempts=3).type == "app_error"
        assert len(s.notes(f"refused-{retryable}")) == runs
    error = cause(run, "missing", attempts=2)
    assert (error.type, error.non_retryable) == ("unknown_handler", False)


def test_a_handler_may_raise_temporals_own_error(polling, run):
    s = polling()
    error = cause(run, "decline", attempts=3)
    assert (error.type, error.details, error.non_retryable) == ("Declined", ({"card": 4},), True)
    assert len(s.notes("declined")) == 1


def test_metadata_crosses_unchanged_and_the_trace_goes_on(polling, flows, run, queue):
    polling()
    for name in ("order-注文", "order-訂單", "two\nlines"):
        assert run("sleep", 0, id=name)["metadata"]["temporal-workflow-id"] == name
    trace = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "baggage": "tenant=7"}
    assert trace.items() <= run("sleep", 0, headers={"_tracer-data": trace})["metadata"].items()
    assert "traceparent" not in run("sleep", 0, headers={"_tracer-data": 5})["metadata"]
    standalone = flows.client.execute_activity(
        "sleep", 0, id="alone", task_queue=queue, start_to_close_timeout=timedelta(seconds=60)
    )
    assert flows.wait(standalone)["metadata"] == {"temporal-activity-id": "alone", "temporal-attempt": "1"}


def test_a_workflow_can_wait_for_a_cancelled_handler_to_stop(polling, flows, queue):
    s = polling()
    handle = flows.start("write_when_cancelled", queue=queue, wait_for_cancellation=True)
    s.noted("began")
    flows.wait(handle.cancel())
    s.noted("writing")
    result = flows.begin(handle.result())
    assert not concurrent.futures.wait([result], 1).done
    s.open_gate("writing")
    assert isinstance(result.exception(60), WorkflowFailureError)


def test_a_blocking_activity_outlasts_its_heartbeat_timeout_and_ours_and_runs_once(polling, run):
    s = polling("timeout = 1")
    answer = run("sleep", 6, heartbeat=3)
    assert answer["metadata"]["temporal-attempt"] == "1" and 50 < answer["remaining"] < 100
    assert len(s.notes("slept")) == 1


def test_so_does_one_that_blocks_the_loop_for_less_than_hang_timeout(polling, run):
    s = polling(app="on_loop")
    run("block", 6, heartbeat=3)
    assert len(s.notes("blocked")) == 1


def test_a_hung_loop_is_killed_and_its_activity_retried(polling, run):
    s = polling("hang_timeout = 1", "on_loop")
    assert run("block_once") == "2"
    assert s.incident("one")["reason"] == "unresponsive"


@pytest.mark.parametrize("threads", [1, 8])
def test_a_retry_waits_until_a_stranded_first_attempt_is_dead(polling, run, threads):
    s = polling(f"hang_timeout = 1\nthreads = {threads}")
    assert run("hang_once", "never", timeout=4) >= 2
    assert s.incident("one")["reason"] == "stranded"
    assert "the first attempt still runs" not in s.log()


def test_cancellation_reaches_the_handler(polling, flows, queue):
    s = polling(app="on_loop")
    handle = flows.start("until_cancelled", queue=queue)
    s.noted("never")
    flows.wait(handle.cancel())
    s.noted("cancelled")
    eventually(lambda: s.app("one")["calls_in_flight"] == 0)


def test_work_that_one_host_has_no_room_for_goes_to_another(polling, flows, queue):
    full = polling("threads = 2", env={"HOST": "full"})
    handles = [flows.start("wait", "gate", queue=queue) for _ in range(10)]
    full.noted("gate", 2)
    other = polling(env={"HOST": "other"})
    other.noted("gate", 8)
    for s in (full, other):
        s.open_gate("gate")
    assert sorted(flows.wait(handle.result()) for handle in handles) == ["full"] * 2 + ["other"] * 8


def test_killing_one_of_two_supervisors_loses_no_workflow(polling, flows, queue):
    doomed, other = (polling("threads = 4", env={"HOST": name}) for name in ("doomed", "other"))
    handles = [flows.start("wait", "gate", queue=queue, heartbeat=3) for _ in range(20)]
    for s in (doomed, other):
        s.noted("gate", 4)
    doomed.process.kill()
    other.open_gate("gate")
    assert {flows.wait(handle.result()) for handle in handles} == {"other"}


def test_a_restart_and_a_shutdown_let_an_activity_finish(polling, flows, queue):
    s = polling()
    handle = flows.start("wait", "gate", queue=queue, attempts=1)
    s.noted("gate")
    s.restart("one")
    s.process.terminate()
    eventually(lambda: s.probes.get("/readyz").status_code == 503)
    s.open_gate("gate")
    assert flows.wait(handle.result()) == ""
    assert s.process.wait(60) == 0


def test_an_upgrade_lets_an_activity_finish_where_it_started_and_runs_each_once(polling, flows, run, queue):
    s = polling()
    handle = flows.start("wait", "gate", queue=queue, attempts=1, heartbeat=5)
    (worker,) = s.noted("gate")
    upgrading = background(lambda: [s.upgrade() for _ in range(3)])
    during = []
    while not upgrading.done():
        during.append(flows.start("note_number", len(during), queue=queue, attempts=4, heartbeat=5))
        flows.wait(during[-1].result())
    assert s.notes("numbers") == [str(number) for number in range(len(during))]
    # Temporal's SDK drops a task that is on its way to a poll which it cancels, and the server then retries.
    # Any other failure would be ours.
    for one in during:
        for event in flows.wait(one.fetch_history()).events:
            if (started := event.activity_task_started_event_attributes).attempt > 1:
                assert started.last_failure.HasField("timeout_failure_info")
    assert upgrading.result()
    eventually(lambda: len(s.fronts()) == 2)  # the first and the last, so no poll is being cancelled
    assert run("double", 2, attempts=1) == 4
    assert alive(int(worker)) and s.app("one")["pid"] != int(worker)
    s.open_gate("gate")
    assert (flows.wait(handle.result()), s.notes("gate")) == ("", [worker])
    eventually(lambda: len(s.fronts()) == 1)


def test_an_outage_touches_no_other_door_and_polling_resumes(polling, queue, tmp_path):
    s = polling(port=(port := free_port()))
    eventually(lambda: "can't poll Temporal" in s.log())
    assert "can't poll Temporal" in s.app("one")["problem"]
    with s.load("one", "double"):
        for number in range(2):
            with temporal_server(port, tmp_path / "db"), Workflows(port).running() as flows:
                assert flows.run("double", number, queue=queue, heartbeat=3) == 2 * number
                assert "can't poll" not in s.app("one")["problem"]


def test_tls_and_an_api_key(polling, run, port, tmp_path):
    """The development server has neither, so HAProxy stands in front of it and demands both."""
    certificates.make(tmp_path)
    (tmp_path / "both.pem").write_text(
        (tmp_path / "cert.pem").read_text() + (tmp_path / "key.pem").read_text()
    )
    (tmp_path / "api-key").write_text("sesame\n")
    (tmp_path / "haproxy.cfg").write_text(f"""
        listen temporal
            mode http
            bind 127.0.0.1:{(guarded := free_port())} ssl crt both.pem ca-file ca.pem verify required alpn h2
            http-request deny unless {{ req.hdr(authorization) -m str "Bearer sesame" }}
            server temporal 127.0.0.1:{port} proto h2
""")
    files = {"tls_ca": "ca.pem", "tls_cert": "cert.pem", "tls_key": "key.pem", "api_key_file": "api-key"}
    with server("haproxy", "-q", "-C", tmp_path, "-f", "haproxy.cfg", port=guarded):
        s = polling(
            port=guarded, temporal="\n".join(f'{key} = "{tmp_path / name}"' for key, name in files.items())
        )
        assert run("double", 4) == 8
        s.stop()
    assert "sesame" not in s.log()


def test_the_shop_example_has_an_activity(serve, flows):
    folder = ROOT / "examples/shop"
    serve((folder / "apps.toml").read_text().replace("127.0.0.1:7233", flows.address), directory=folder)
    assert flows.run("invoice", "tray", 3, queue="shop") == "3 x tray: 27.00"
