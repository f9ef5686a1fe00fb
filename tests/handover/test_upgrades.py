"""An upgrade, and the loss of a front, under a parent that stays small."""

import psutil

import certificates
from harness import alive, background, eventually, failure
from upgrading import ONE, PAIR


def test_long_calls_finish_in_the_old_front_and_keys_hold_across_both(serve):
    s = serve(PAIR.replace("\n[", "\ndrain_timeout = 0.5\n[", 1))
    old, worker = s.front, s.app("one")["pid"]
    holder = background(s.call, "one", "wait", "gate", key="held", timeout=100)
    s.noted("gate")
    queued = background(s.call, "one", "pid", key="held", timeout=100)
    unrelated = background(s.call, "one", "wait", "unrelated", key="other", timeout=100)
    eventually(lambda: s.app("one")["calls_in_flight"] == 3)
    for _ in range(2):  # so that a front stands between the holder's and the waiter's
        s.upgrade()
    new = s.app("one")["pid"]
    assert s.call("one", "pid", key="free") == s.call("other", "echo", new, key="held") == new
    assert "its key" in failure(s.call, "one", "pid", key="held", timeout=1).message
    waiter = background(s.call, "one", "pid", key="held", timeout=100)
    s.open_gate("gate")
    assert (holder.result(), queued.result(), waiter.result()) == (worker, worker, new)
    assert not unrelated.done() and alive(old.pid)
    s.open_gate("unrelated")
    assert unrelated.result() == worker
    eventually(lambda: not alive(old.pid))


def test_a_recovery_keeps_credentials_that_are_no_longer_on_disk(serve, tmp_path):
    certificates.make(tmp_path)
    (tmp_path / "tokens").write_text("sesame")
    files = {"tls_cert": "cert.pem", "tls_key": "key.pem", "token_file": "tokens"}
    s = serve(ONE, server="\n".join(f'{key} = "{tmp_path / name}"' for key, name in files.items()))
    (tmp_path / "key.pem").write_text("half a key")
    (tmp_path / "tokens").unlink()
    s.front.kill()
    s.incident("(front)")
    url = f"https://{s.listeners['http']}/one/echo"
    assert s.http.post(url, json=1, headers={"authorization": "Bearer sesame"}).json() == 1
    assert s.http.post(url, json=1).status_code == 401


def test_the_parent_is_small(serve):
    s = serve(ONE)
    assert psutil.Process(s.process.pid).memory_full_info().pss < 10_000_000
