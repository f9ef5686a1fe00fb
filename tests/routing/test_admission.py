"""Refusing calls."""

from app_supervisor.config.settings import AppSettings
from app_supervisor.routing.app_queue import AppQueue
from app_supervisor.routing.calls.call import Call, CallKind


def test_refusals_come_at_once_until_they_are_a_flood():
    route = AppQueue("one", AppSettings.model_validate({"app": "a:b"}, context="."))
    route.admission.closed = "is stopped"

    def pauses(count, now):
        calls = [Call(CallKind.UNARY, "handler", b"", b"") for _ in range(count)]
        for call in calls:
            call.arrived = now
            route.submit(call)
        assert {call.error.reason for call in calls} == {"app_unavailable"}
        return [call.pause for call in calls]

    burst = pauses(2000, now=100)
    assert not any(burst[:999]) and all(0 < pause <= 0.1 for pause in burst[1000:])
    assert not any(pauses(99, now=101))
