"""A front that is stopping tells its clients first, so that no call fails."""

import http.client
from collections import Counter

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from app_protos.gateway_pb2 import CallRequest
from harness import background, eventually
from on_the_wire import dial, read_to_end

ONE = '[apps.one]\napp = "sample:app"\n'


def test_a_client_of_two_supervisors_loses_no_call_when_one_stops(serve):
    leaving, staying = serve(ONE), serve(ONE)
    pids, answers = {s.app("one")["pid"] for s in (leaving, staying)}, Counter()
    target = f"ipv4:{leaving.listeners['grpc']},{staying.listeners['grpc']}"
    with grpc.insecure_channel(target, [("grpc.lb_policy_name", "round_robin")]) as channel:
        call = channel.unary_unary("/app_supervisor.v1.Gateway/Call", CallRequest.SerializeToString)

        def keep_calling():
            while leaving.process.poll() is None:
                answers[call(CallRequest(app="one", handler="pid"), timeout=60)] += 1

        callers = [background(keep_calling) for _ in range(3)]
        long = leaving.begin("one", "wait", "long")
        leaving.noted("long")
        eventually(lambda: len(answers) == len(pids))
        leaving.process.terminate()
        eventually(lambda: leaving.app("one")["draining_pids"])
        before = answers.total()
        eventually(lambda: answers.total() > before + 100 or any(caller.done() for caller in callers))
        leaving.open_gate("long")
        assert [caller.result() for caller in callers] == [None] * 3
    assert long.code() is grpc.StatusCode.OK


def test_clients_are_asked_to_leave_during_shutdown_delay(serve):
    s = serve(ONE, server="shutdown_delay = 60")
    kept = http.client.HTTPConnection(s.listeners["http"], timeout=60)

    def closes():
        kept.request("POST", "/one/pid")
        with kept.getresponse() as response:
            assert (response.status, response.read()) == (200, b"%d" % s.app("one")["pid"])
            return response.will_close

    assert not closes()
    s.process.terminate()
    eventually(closes)
    assert closes()
    s.process.kill()


def test_what_would_last_for_ever_does_not_hold_up_shutdown(serve):
    s = serve('[apps.bare]\napp = "bare:app"\ndrain_timeout = "1h"')
    with (
        grpc.insecure_channel(s.listeners["grpc"]) as channel,
        connect(f"ws://{s.listeners['http']}/bare/", proxy=None) as chat,
        dial(s.listeners["http"], b"GET /bare/ HTTP/1.1\r\n\r\n") as idle,
        dial(s.listeners["http"]) as silent,
        dial(s.listeners["grpc"]) as also_silent,
    ):
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert (next(watch).status, idle.recv(1)) == (1, b"H")
        s.process.terminate()
        assert [update.status for update in watch] == [2]
        with pytest.raises(ConnectionClosed, match="1012"):
            chat.recv()
        assert s.process.wait(60) == 0
        for client in (idle, silent, also_silent):
            read_to_end(client)
