"""`@activity.defn` functions, on a real server. A test that takes `host` runs on the SDK's worker too."""

import concurrent.futures
import functools
import json
import subprocess
import sys
import uuid
from datetime import date

import pytest
from temporalio.client import WorkflowFailureError
from temporalio.exceptions import CancelledError, TimeoutType

from harness import APPS, ROOT, background, eventually, failure, free_port
from programs import OWN_APPS, sh, virtualenv
from workflows import Workflows, cause, temporal_server

sys.path += [str(OWN_APPS), str(APPS)]
from sdk_activities import CONVERTER, Item, Order


@pytest.fixture(scope="module")
def flows(tmp_path_factory):
    with (
        temporal_server(port := free_port(), tmp_path_factory.mktemp("temporal") / "db"),
        Workflows(port, CONVERTER).running() as flows,
    ):
        yield flows


def hosted(serve, flows, app="app", start=True):
    queue = uuid.uuid4().hex
    tables = f'[temporal]\naddress = "{flows.address}"\n'
    tables += f'[apps.one]\napp = "sdk_activities:{app}"\ntask_queue = "{queue}"\n'
    s = serve(tables, directory=OWN_APPS, env={"PYTHONPATH": str(APPS)}, start=start)
    s.queue, s.run, s.begin = (
        queue,
        *(functools.partial(how, queue=queue) for how in (flows.run, flows.start)),
    )
    return s


@pytest.fixture(scope="module")
def ours(serve_for_module, flows):
    return hosted(serve_for_module, flows)


@pytest.fixture(scope="module")
def sdk(serve_for_module, flows):
    s = hosted(serve_for_module, flows, start=False)
    command = [sys.executable, OWN_APPS / "sdk_activities.py", flows.address, s.queue]
    with subprocess.Popen(command, env=s.env, stderr=subprocess.DEVNULL) as process:
        yield s
        process.kill()


@pytest.fixture(params=["sdk", "ours"])
def host(request):
    return request.getfixturevalue(request.param)


def test_names_methods_arguments_and_types_through_a_codec(host):
    order = Order(items=[], due=date(2030, 1, 1))
    added = host.run("shop: add item", order, Item("tea", 3), 2, result_type=Order)
    assert added == Order(items=[Item("tea", 5)], due=date(2030, 1, 3))
    assert host.run("no such name", 1, "two") == ["no such name", 1, "two"]
    assert cause(host.run, "shop: add item", 1, 2, 3, attempts=1).message == "Failed decoding arguments"


def test_info_is_what_the_sdks_worker_gives(sdk, ours):
    theirs, mine = (s.run("about", id="order-注文\n1", attempts=4) for s in (sdk, ours))
    assert mine["workflow_id"] == repr("order-注文\n1") and mine["task_queue"] == repr(ours.queue)
    differing = {name for name in theirs if theirs[name] != mine[name]}
    times = {"scheduled_time", "current_attempt_scheduled_time", "started_time"}
    assert differing == times | {"task_queue", "task_token", "workflow_run_id"}
    assert all(mine[name].endswith("tzinfo=datetime.timezone.utc)") for name in times)


def test_external_storage_is_told_what_the_sdks_worker_tells_it(sdk, ours):
    for host in (sdk, ours):
        running = background(host.run, "stored", id="storing")
        host.noted("stored")
        host.open_gate("stored-heartbeat")
        assert running.result() == "store this too"
    assert ours.notes("stored") == sdk.notes("stored")
    assert len(ours.notes("stored")) == 2


def test_failures_keep_their_type_details_cause_and_finality(host):
    for kind, runs in (("final", 1), ("retryable", 3)):
        error = cause(host.run, "fail", kind, attempts=3)
        assert (error.type, error.message, error.details) == ("Declined", "no such card", ({"card": 4}, 5))
        assert (error.non_retryable, error.cause.type) == (kind == "final", "ValueError")
        assert len(host.notes(f"failed-{kind}")) == runs
    error = cause(host.run, "fail", "plain", attempts=1)
    assert (error.type, error.message) == ("KeyError", "'missing'")
    assert "sdk_activities.py" in error.failure.stack_trace


@pytest.mark.parametrize("name", ["resume", "plain_resume"])
def test_a_retry_gets_the_last_heartbeats_details(host, name):
    assert host.run(name, attempts=2) == [{"done": 3}, "注文"]


def test_heartbeats_that_fail_or_never_come(host):
    assert "serialize" in cause(host.run, "unencodable_heartbeat", attempts=1).message
    assert cause(host.run, "silent", attempts=1, heartbeat=1).type == TimeoutType.HEARTBEAT


@pytest.mark.parametrize("outcome", ["raise", "return"])
@pytest.mark.parametrize("name", ["cancellable", "plain_cancellable"])
def test_a_cancelled_activity_decides_how_and_when_it_ends(host, flows, name, outcome):
    handle = host.begin(name, gate := uuid.uuid4().hex, outcome, wait_for_cancellation=True)
    host.noted(f"{gate}-began")
    flows.wait(handle.cancel())
    host.noted(gate)
    result = flows.begin(handle.result())
    assert not concurrent.futures.wait([result], 0.5).done
    host.open_gate(gate)
    if outcome == "return":
        assert result.result(60) == "True True"
    else:
        error = result.exception(60)
        assert isinstance(error, WorkflowFailureError) and isinstance(error.cause, CancelledError)


def test_interceptors_see_arguments_results_heartbeats_and_headers(host):
    seen = host.run("intercepted", "word", headers={"tenant": "a"})
    assert seen == ["word outer inner", "inner", "beat", "tenant", "outer", "beat", "tenant"]


def test_completion_from_elsewhere_with_the_activitys_client(host):
    assert host.run("elsewhere", attempts=1) == "from elsewhere"


def test_only_temporal_can_call_an_activity_and_failures_are_counted(ours):
    assert failure(ours.call, "one", "about").reason == "unknown_handler"
    cause(ours.run, "fail", "counted", attempts=1)
    assert ours.metric("supervisor_calls_total", handler="fail", code="app_error") >= 1


def test_a_restart_tells_an_activity_and_lets_it_finish(serve, flows):
    s = hosted(serve, flows)
    handle = s.begin("until_shutdown", attempts=1)
    s.noted("until_shutdown")
    s.restart("one")
    assert flows.wait(handle.result()) == "told"


def test_a_hung_activity_gets_its_worker_replaced_and_is_retried_there(serve, flows):
    s = hosted(serve, flows)
    assert s.run("hang_once", heartbeat=3) == 2  # while the retry waits, the front beats for it each second
    assert "hang_once" in s.incident("one")["summary"]
    eventually(lambda: s.app("one")["pid"] != int(s.notes("hung")[0]))


def test_mistakes_are_named_by_check(serve, flows):
    for app, problem in (("undecorated", "@activity.defn"), ("twice", "more than one activity")):
        checked = hosted(serve, flows, app, start=False).cli("check")
        assert checked.returncode == 1 and problem in checked.stdout


def test_a_task_of_atlans_sdk_in_its_own_virtualenv(serve, flows, tmp_path):
    """With no Dapr sidecar, object store or Segment key, the SDK contacts nothing."""
    python = virtualenv(tmp_path / "venv", "atlan-application-sdk==3.52.0")
    env = f'ATLAN_ENABLE_OBSERVABILITY_STORE_SINK = "false", ATLAN_TEMPORARY_PATH = "{tmp_path}"'
    s = serve(
        f"""
        [temporal]
        address = "{flows.address}"
        [apps.one]
        app = "atlan_tasks:app"
        python = "{python}"
        task_queue = "atlan"
        pass_env = []
        env = {{ {env} }}
        """,
        directory=OWN_APPS,
    )
    task = {"app_name": "counter", "task_name": "count", "run_id": "run"}
    with Workflows(flows.port, queue="plain").running() as plain:
        count = functools.partial(plain.run, "counter:count", task, queue="atlan", attempts=3)
        assert count({"text": "one two three"})["words"] == 3
        error = cause(count, {"text": ""})
    assert (error.type, error.non_retryable) == ("InvalidInputError", True)
    assert error.details[0]["message"] == "there is no text"
    assert not s.app("one")["restarts"]


def test_the_example_runs_its_workflows_in_a_background_task(serve, flows):
    folder = ROOT / "examples/temporal"
    s = serve((folder / "apps.toml").read_text().replace("127.0.0.1:7233", flows.address), directory=folder)
    command = ["temporal", "workflow", "execute", "--address", flows.address, "--output", "json"]
    command += ["--type", "Checkout", "--task-queue", "checkout", "--input", '{"item": "tea", "count": 3}']
    for _ in range(2):
        assert json.loads(sh(*command))["result"] == 12
        s.restart("checkout")
    assert "Traceback" not in s.log()
