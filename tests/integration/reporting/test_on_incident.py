"""The command that is run for each incident."""

import json
import sys

import pytest

from harness import alive, eventually, failure, run

SHOP = '[apps.shop]\napp = "shop:app"\n'


def serve_with(serve, script, *arguments, more=""):
    s = serve(SHOP, server=f"on_incident = {json.dumps(['./notify', *arguments])}\n{more}", start=False)
    (s.folder / "notify").write_text(f"#!{sys.executable}\nimport os, subprocess, sys, time\n{script}")
    (s.folder / "notify").chmod(0o755)
    return s.start()


def crash(s):
    failure(s.call, "shop", "crash")
    assert s.call("shop", "fine") == 1


def test_it_gets_each_report_and_its_arguments_as_they_are_written(serve):
    script = "open('got.notes', 'a').write(sys.argv[1] + '\\n' + sys.stdin.read())"
    s = serve_with(serve, script, "$(touch shell); *")
    for count in (2, 4):
        crash(s)
        argument, report = s.noted("got", count)[-2:]
        assert argument == "$(touch shell); *" and json.loads(report) == s.incident("shop")
    assert "on_incident" not in s.log()


def test_one_that_hangs_delays_no_recovery_and_is_killed_with_its_children(serve):
    script = "print(subprocess.Popen(['sleep', '600']).pid, file=open('pid.notes', 'a'), flush=True)\n"
    s = serve_with(serve, f"{script}time.sleep(600)", more="on_incident_timeout = 3")
    crash(s)
    crash(s)
    children = s.noted("pid", 2)
    eventually(lambda: s.log().count("was killed after 3 s") == 2)
    eventually(lambda: not any(alive(int(pid)) for pid in children))


def test_its_failures_are_logged(serve):
    s = serve_with(serve, "print('x' * 1_000_000, flush=True); sys.exit('no such channel')")
    crash(s)
    eventually(lambda: "exited with 1" in s.log())
    assert "no such channel" in s.log()
    (s.folder / "notify").unlink()
    crash(s)
    eventually(lambda: "could not be run" in s.log())


@pytest.mark.parametrize(
    ("value", "error"),
    [('"curl example.com"', "no shell runs it"), ("[]", "no shell"), ('["./absent"]', "there is no program")],
)
def test_a_command_that_could_never_run_is_refused(serve, value, error):
    result = run("check", "--apps", serve(SHOP, server=f"on_incident = {value}", start=False).file)
    assert result.returncode == 2 and error in result.stderr
