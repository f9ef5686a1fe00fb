"""gRPC servicers behave as on grpcio's own servers, and are kept alive as any other app is."""

import ast
import contextlib
import json
import queue
import subprocess
import sys
import time

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import certificates
from harness import APPS, eventually, failure

sys.path.append(str(APPS))
from lab_pb2 import Note
from lab_pb2_grpc import LabStub

HOSTED = """
[apps.plain]
app = "lab:plain"
hosts = ["plain.example"]
threads = 2
max_message = "8MiB"
[apps.aio]
app = "lab:aio"
hosts = ["aio.example"]
max_message = "8MiB"
"""
KINDS = ("plain", "aio")
ONE = '[apps.one]\napp = "lab:bare"\n'


def dial(address, host=None):
    options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
    return grpc.insecure_channel(address, options + [("grpc.default_authority", host)] * bool(host))


@pytest.fixture(scope="module")
def s(serve_for_module):
    return serve_for_module(HOSTED)


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def ours(s, kind):
    with dial(s.listeners["grpc"], f"{kind}.example:443") as channel:
        yield channel


@pytest.fixture(scope="module")
def lab(ours):
    return LabStub(ours)


@pytest.fixture(scope="module")
def stock(s, kind):
    command = [sys.executable, "lab.py", kind]
    with subprocess.Popen(command, cwd=APPS, env=s.env, stdout=subprocess.PIPE, text=True) as server:
        try:
            with dial(f"127.0.0.1:{server.stdout.readline().strip()}") as channel:
                yield channel
        finally:
            server.kill()


@pytest.fixture
def stub_of():
    with contextlib.ExitStack() as stack:
        yield lambda s, host=None: LabStub(stack.enter_context(dial(s.listeners["grpc"], host)))


def outcome(channel, method, requests, timeout=3000, **options):
    """All that a client sees. On the wire, every kind of method is a two-way stream."""
    encoded = [one if isinstance(one, bytes) else one.SerializeToString() for one in requests]
    path = method if "/" in method else f"/lab.v1.Lab/{method}"
    call, replies = channel.stream_stream(path)(iter(encoded), timeout=timeout, **options), []
    with contextlib.suppress(grpc.RpcError):
        replies.extend(call)
    if method in ("One", "Gather") and call.code() != StatusCode.OK:
        replies = []  # a stub would ignore them
    return call.code(), call.details(), replies, call.initial_metadata(), call.trailing_metadata()


ACTS = {
    "": StatusCode.OK,
    "describe": StatusCode.OK,
    "head": StatusCode.OK,
    "trailers": StatusCode.OK,
    "code": StatusCode.NOT_FOUND,
    "abort": StatusCode.PERMISSION_DENIED,
    "rich": StatusCode.FAILED_PRECONDITION,
    "raise": StatusCode.UNKNOWN,
    "code-and-raise": StatusCode.DATA_LOSS,
}


@pytest.mark.parametrize("method", ["One", "Spread", "Gather", "Chat"])
@pytest.mark.parametrize("act", ACTS)
def test_each_kind_of_method_answers_as_on_grpcio(ours, stock, method, act):
    before = 0 if act == "head" else 2
    requests = [Note(data=b"x")] * before * (method in ("Gather", "Chat")) + [Note(act=act, count=before)]
    metadata = (("m", "1"), ("m", "2, 3"), ("m-bin", b"\0\xff\n"), ("empty", ""), ("authorization", "Own x"))
    seen = [outcome(channel, method, requests, metadata=metadata) for channel in (ours, stock)]
    assert seen[0] == seen[1]
    assert seen[0][0] == ACTS[act]


CORNERS = {
    "an empty message": ("One", [Note()], {}),
    "an empty stream": ("Gather", [], {}),
    "a stream of empty messages": ("Chat", [Note()] * 3000, {}),
    "no deadline": ("One", [Note(act="describe")], {"timeout": None}),
    "a large message": ("One", [Note(data=bytes(6 << 20))], {}),
    "large messages in a stream": ("Chat", [Note(data=bytes(3 << 20)), Note()] * 3, {}),
    "a long upload": ("Gather", [Note(data=bytes(100_000))] * 200, {}),
    "gzip": ("Chat", [Note(data=bytes(100_000))] * 2, {"compression": grpc.Compression.Gzip}),
    "a request that can't be parsed": ("One", [b"\xff"], {}),
    "a reply of the wrong type": ("One", [Note(act="wrong-type")], {}),
    "no reply": ("One", [Note(act="nothing")], {}),
    "no reply to serialize, under channelz": ("/grpc.channelz.v1.Channelz/Nothing", [b""], {}),
    "an abort that is caught": ("One", [Note(act="abort-caught")], {}),
    **{
        f"{act} as {number}": ("One", [Note(act=act, count=number)], {})
        for act in ("numbered", "abort-numbered")
        for number in (5, 16, 99)
    },
    "OK by number": ("One", [Note(act="numbered")], {}),
    "an unknown method": ("Missing", [Note()], {}),
    "a method with no descriptor": ("/Raw/Reverse", [b"abc"], {}),
    **{
        f"a guard that does {what} on {method}": (method, [Note()], {"metadata": [("guard", what)]})
        for what in ("deny", "raise", "hide")
        for method in ("One", "Chat")
    },
}


@pytest.mark.parametrize("corner", CORNERS)
def test_corners_are_as_on_grpcio(ours, stock, kind, corner):
    method, requests, options = CORNERS[corner]
    mine, theirs = (outcome(channel, method, requests, **options) for channel in (ours, stock))
    if theirs[1] == "Method not found!":  # the door's words say more
        assert mine[0] == StatusCode.UNIMPLEMENTED or (kind, method) == ("aio", "/Raw/Reverse")
    else:
        assert mine == theirs


def test_a_method_that_the_servicer_left_out(lab):
    assert lab.Unwritten.future(Note()).code() == StatusCode.UNIMPLEMENTED


def test_the_supervisors_own_errors(lab):
    assert lab.One.future(Note(act="app-error")).code() == StatusCode.OUT_OF_RANGE
    assert "printable ASCII" in lab.One.future(Note(act="bad-metadata")).details()
    too_large = Note(data=bytes(9 << 20))
    for call in (lab.One.future(too_large), lab.Gather.future(iter([Note(), too_large]))):
        assert (call.code(), "max_message" in call.details()) == (StatusCode.RESOURCE_EXHAUSTED, True)


def test_a_conversation_takes_turns(lab):
    outbox = queue.SimpleQueue()
    replies = lab.Chat(iter(outbox.get, None))
    for text in "abc":
        outbox.put(Note(text=text))
        assert next(replies).text == text
    outbox.put(None)
    assert list(replies) == []


def test_initial_metadata_does_not_wait_for_the_reply(s, ours, kind):
    method = ours.unary_stream(
        "/lab.v1.Lab/One", Note.SerializeToString, Note.FromString
    )  # a future would wait
    call = method(Note(act="head", text=f"head-{kind}"))
    assert ("h", "1") in call.initial_metadata()
    s.open_gate(f"head-{kind}")
    assert next(call).act == "head"


def test_a_method_learns_that_its_call_has_ended(s, lab, kind):
    call = lab.One.future(Note(act="watch", text=f"cancel-{kind}"))
    s.noted(f"cancel-{kind}")
    call.cancel()
    assert s.noted(f"cancel-{kind}.ended") == ["True"]

    outbox = queue.SimpleQueue()
    outbox.put(Note(text=f"upload-{kind}"))
    call = lab.Gather.future(iter(outbox.get, None))
    s.noted(f"upload-{kind}")
    call.cancel()
    assert s.noted(f"upload-{kind}.ended") == ["True"]
    outbox.put(None)

    lab.One(Note(act="callback", text=f"callback-{kind}"))
    s.noted(f"callback-{kind}")


def test_a_deadline_ends_the_call(s, lab, kind):
    assert (
        lab.One.future(Note(act="watch", text=f"late-{kind}"), timeout=1).code()
        == StatusCode.DEADLINE_EXCEEDED
    )
    assert s.noted(f"late-{kind}.ended") == ["True"]


def test_an_unread_stream_holds_back_only_itself(s, lab, kind):
    name = f"flood-{kind}"
    call = lab.Spread(Note(act="flood", text=name, count=1000, data=bytes(1 << 20)))
    assert next(call).count == 0
    assert lab.One(Note(text="through")).text == "through"
    assert len(s.notes(name)) < 100
    call.cancel()
    s.noted(f"{name}.closed")


def test_plain_streams_keep_their_threads_as_on_grpcio(s, stub_of):
    lab, outbox, before = stub_of(s, "plain.example"), queue.SimpleQueue(), len(s.notes("chat"))
    quiet = [lab.Chat(iter(outbox.get, None)) for _ in range(2)]
    s.noted("chat", before + 2)
    assert lab.One.future(Note(), timeout=0.6).code() == StatusCode.DEADLINE_EXCEEDED
    for _ in quiet:
        outbox.put(None)
    assert lab.One(Note(text="through")).text == "through"


def test_an_abort_is_sent_before_the_method_cleans_up(s, stub_of):
    call = stub_of(s, "aio.example").One.future(Note(act="abort-and-clean-up", text="abort"))
    assert call.code() == StatusCode.NOT_FOUND
    s.open_gate("abort")
    s.noted("abort.cleaned")


def test_calls_with_one_key_take_turns(s, lab, kind):
    key = [("call-key", "k")]
    first = lab.One.future(Note(act="wait", text=f"key-{kind}"), metadata=key)
    s.noted(f"key-{kind}")
    assert "its key" in lab.One.future(Note(), metadata=[*key, ("call-timeout", "0.2")]).details()
    second = lab.One.future(Note(text="after"), metadata=key)
    s.open_gate(f"key-{kind}")
    assert first.result().count and second.result().text == "after"


def test_calls_are_counted_by_method(s, lab, kind):
    lab.Look(Note())
    assert lab.Look.future(Note(act="code")).code() == StatusCode.NOT_FOUND
    for code in ("ok", "app_error"):
        assert s.metric("supervisor_calls_total", app=kind, handler="/lab.v1.Lab/Look", code=code) == 1


def test_a_method_is_no_handler(s):
    assert failure(s.call, "plain", "/lab.v1.Lab/One").reason == "unknown_handler"


def test_reflection_describes_the_services(s):
    with dial(s.listeners["grpc"]) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {"lab.v1.Lab", "app_supervisor.v1.Gateway"} <= set(database.get_services())
        chat = DescriptorPool(database).FindServiceByName("lab.v1.Lab").methods_by_name["Chat"]
    assert chat.input_type.fields_by_name["unused"].message_type.full_name == "google.protobuf.Duration"


def test_health_follows_the_app_and_its_own_health_servicer(s):
    def check(service, host):
        with dial(s.listeners["grpc"], host) as channel:
            return HealthStub(channel).Check(HealthCheckRequest(service=service)).status

    assert check("lab.v1.Lab", "aio.example") == HealthCheckResponse.SERVING
    assert check("lab.v1.Lab", "plain.example") == HealthCheckResponse.SERVING
    assert check("Raw", None) == HealthCheckResponse.NOT_SERVING
    s.cli("stop", "aio")
    assert check("lab.v1.Lab", "aio.example") == HealthCheckResponse.NOT_SERVING
    assert s.cli("start", "aio").returncode == 0


def test_a_shared_service_needs_its_host(s, stub_of):
    call = stub_of(s).One.future(Note())
    assert call.code() == StatusCode.UNIMPLEMENTED
    assert "hosts" in call.details()


def test_a_queued_call_goes_to_the_replacement_and_a_running_one_finishes(serve, stub_of):
    s = serve(ONE + "threads = 1")
    lab, old = stub_of(s), s.app("one")["pid"]
    running = lab.One.future(Note(act="wait", text="busy"))
    s.noted("busy")
    queued = [lab.One.future(Note(act="pid")), lab.Gather.future(iter([Note(), Note(act="pid")]))]
    eventually(lambda: s.metric("supervisor_offload_queued", app="one") == 2)
    s.restart("one")
    assert [call.result().count for call in queued] == [s.app("one")["pid"]] * 2
    s.open_gate("busy")
    assert running.result().count == old


@pytest.mark.long
def test_only_a_method_that_its_proto_calls_idempotent_is_run_again(serve, stub_of):
    lab = stub_of(serve(ONE))
    assert lab.One.future(Note(act="crash-once", text="a")).code() == StatusCode.ABORTED
    assert lab.Look(Note(act="crash-once", text="b")).text == "b"


@pytest.mark.long
def test_the_default_timeout_ends_a_hung_method_but_no_quiet_stream(serve, stub_of):
    s = serve(ONE + "threads = 3\ntimeout = 2\nhang_timeout = 1")
    lab, old, outbox = stub_of(s), s.app("one")["pid"], queue.SimpleQueue()
    quiet = lab.Chat(iter(outbox.get, None))
    s.noted("chat")
    hung = [lab.One.future(Note(act=act, text="never")) for act in ("wait", "head")]
    assert [call.code() for call in hung] == [StatusCode.DEADLINE_EXCEEDED] * 2
    assert lab.One(Note(act="pid"), timeout=60).count != old
    assert "wait_at" in s.incident("one")["summary"]
    s.open_gate("never")
    outbox.put(Note(act="pid"))
    assert next(quiet).count == old
    outbox.put(None)


@pytest.mark.long
def test_a_call_wakes_an_app_whose_services_are_not_known_yet(serve, stub_of):
    s = serve(ONE + "required = false\nidle_timeout = 100")
    assert stub_of(s).One(Note(text="up")).text == "up"


@pytest.mark.long
def test_the_doors_token_guards_a_servicer_and_is_kept_from_it(serve, stub_of):
    s = serve(ONE, env={"SUPERVISOR_TOKEN": "t" * 32})
    assert stub_of(s).One.future(Note()).code() == StatusCode.UNAUTHENTICATED
    reply = stub_of(s).One(Note(act="describe"), metadata=[("authorization", "Bearer " + "t" * 32)])
    assert "user-agent" in reply.text and "Bearer" not in reply.text


@pytest.mark.long
def test_an_app_that_checks_its_own_tokens_gets_them(serve, stub_of):
    s = serve(ONE + 'auth = "app"', env={"SUPERVISOR_TOKEN": "t" * 32})
    assert (
        "Bearer own" in stub_of(s).One(Note(act="describe"), metadata=[("authorization", "Bearer own")]).text
    )


@pytest.mark.long
def test_a_servicer_sees_its_clients_certificate(serve):
    s = serve(ONE, server='tls_cert = "cert.pem"\ntls_key = "key.pem"\ntls_client_ca = "ca.pem"', start=False)
    certificates.make(s.folder)
    files = [(s.folder / f"{name}.pem").read_bytes() for name in ("ca", "key", "cert")]
    with grpc.secure_channel(s.start().listeners["grpc"], grpc.ssl_channel_credentials(*files)) as channel:
        auth = json.loads(LabStub(channel).One(Note(act="describe")).text)["auth"]
    facts, identities = ast.literal_eval(auth)
    assert identities == [b"localhost", b"127.0.0.1"]
    expected = {
        "transport_security_type": [b"ssl"],
        "x509_common_name": [b"cert"],
        "x509_pem_cert": files[2:],
    }
    assert {name: values for name, values in facts if name in expected} == expected


@pytest.mark.long
def test_a_host_whose_app_cannot_start_does_not_fall_to_another_app(serve, stub_of):
    s = serve(ONE + '[apps.two]\napp = "lab:missing"\nhosts = ["two.example"]')
    assert stub_of(s).One(Note(text="up")).text == "up"
    assert stub_of(s, "two.example").One.future(Note()).code() == StatusCode.UNAVAILABLE


@pytest.mark.long
def test_two_apps_may_not_claim_one_service(serve, stub_of):
    s = serve(ONE + '[apps.two]\napp = "sample:app"')
    pids = [s.app(name)["pid"] for name in ("one", "two")]
    s.write(ONE + '[apps.two]\napp = "lab:aio"')
    for command in ("check", "reload"):
        result = s.cli(command)
        assert result.returncode
        assert all(word in result.stdout + result.stderr for word in ("lab.v1.Lab", "one", "two", "hosts"))
    assert [s.app(name)["pid"] for name in ("one", "two")] == pids

    s.write(ONE + '[apps.two]\napp = "lab:aio"\nhosts = ["two.example"]')
    assert [s.cli(command).returncode for command in ("check", "reload")] == [0, 0]
    answers = [stub_of(s, host).One(Note(act="pid")).count for host in (None, "two.example")]
    assert answers == [s.app(name)["pid"] for name in ("one", "two")]


@pytest.mark.long
def test_of_two_apps_that_start_with_one_service_only_one_serves(serve):
    s = serve(ONE + '[apps.two]\napp = "lab:aio"')
    errors = sorted(s.app(name)["start_error"] or "" for name in ("one", "two"))
    assert errors[0] == ""
    assert "both offer the gRPC service lab.v1.Lab" in errors[1]


@pytest.mark.long
def test_a_method_may_have_a_timeout_of_its_own(serve, stub_of):
    s = serve(ONE + 'timeouts = { "/lab.v1.Lab/Chat" = 0.5 }')
    assert "lab.v1.Lab" in s.cli("check", check=True).stdout
    call = stub_of(s).Chat(iter(lambda: time.sleep(0.01) or Note(), None))  # no message extends it
    with pytest.raises(grpc.RpcError, match="`timeouts` entry"):
        list(call)


@pytest.mark.long
def test_interceptors_of_the_wrong_kind_are_named(serve):
    assert (
        "grpc.aio.ServerInterceptor" in serve('[apps.one]\napp = "lab:mismatched"').app("one")["start_error"]
    )
