"""A loop that only waits its turn at the GIL is left alone. One that hangs among busy threads is not."""

import pytest

from harness import background, eventually

APP = '[apps.one]\napp = "busy:app"\nhang_timeout = 1'


def test_a_loop_that_busy_threads_starve_keeps_its_worker(serve):
    s = serve(APP)
    pid = s.app("one")["pid"]
    starving = background(s.call, "one", "starve", 30)
    eventually(lambda: (app := s.app("one"))["silent_seconds"] > 1.5 or app["pid"] != pid)
    s.open_gate("calm")
    assert (starving.result(), s.call("one", "pid"), s.incidents()) == (pid, pid, [])


@pytest.mark.parametrize("how", ["block", "poll", "spin", "gil"])
def test_busy_threads_hide_no_hang(serve, how):
    s = serve(APP)
    old = s.app("one")["pid"]
    background(s.call, "one", "hang", how, timeout=2)
    s.noted("hung")
    s.replaced("one", old)
    incident = s.incident("one")
    assert incident["reason"] == "unresponsive"
    assert incident["summary"].endswith(("hang",) if how in ("block", "poll") else ("count", "hold_gil"))
