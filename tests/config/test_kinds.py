"""The settings of commands, jobs and parts."""

import math
import re
import signal

import pytest

from app_supervisor.config import ConfigError
from app_supervisor.config.loading import load

SHOP = '[apps.shop]\napp = "m:app"\n'
COMMAND = '[apps.c]\ncommand = ["work"]\n'
JOB = COMMAND + 'schedule = "0 3 * * *"\n'


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "apps.toml").write_text(text)
        return load(str(tmp_path / "apps.toml")).apps

    return read


def test_defaults_reach_only_the_kinds_that_they_make_sense_for(read):
    defaults = '[defaults]\ntimeout = 5\nhealth = "/up"\nthreads = 3\nworkers = "2-4"\nstop_signal = "INT"\n'
    shop, command, job = read(defaults + SHOP + COMMAND + JOB.replace(".c]", ".j]")).values()
    assert (shop.kind, shop.timeout, shop.health, shop.workers) == ("app", 5, "/up", (2, 4))
    assert (command.kind, command.health, command.workers) == ("command", None, (2, 2))
    assert (job.kind, job.timeout, job.workers, job.stop_signal) == ("job", math.inf, (1, 1), signal.SIGINT)


def test_a_part_takes_its_apps_environment_and_its_own_keys_win(read, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "shop.env").write_text("A=file\nB=file\nC=file\nD=file")
    (tmp_path / "part.env").write_text("C=part's file\nD=part's file")
    apps = read(
        '[defaults]\nenv = { B = "default", E = "default" }\n'
        + COMMAND
        + 'part_of = "shop"\nenv_file = "part.env"\nenv = { D = "part" }\n'
        + '[apps.web]\napp = "m:app"\npart_of = "shop"\nstatic = { "/s" = "files" }\n'
        + SHOP
        + 'directory = "site"\npython = "/bin/sh"\npass_env = ["X"]\nenv_file = "shop.env"\n'
        + 'env = { B = "shop" }\nworkers = 4\nbefore_deploy = [["migrate"]]\n'
    )
    part, shop = apps["c"], apps["shop"]
    assert list(apps) == ["c", "web", "shop"]
    assert (part.directory, part.python, part.pass_env) == (shop.directory, "/bin/sh", ("X",))
    assert part.env == {"A": "file", "B": "shop", "C": "part's file", "D": "part", "E": "default"}
    assert (part.workers, part.before_deploy) == ((1, 1), ())
    assert (apps["web"].env, apps["web"].static) == (shop.env, {"/s": str(tmp_path / "site/files")})


@pytest.mark.parametrize(
    ("text", "key", "value"),
    [
        ('[apps.c]\ncommand = ["sleep", 5, ""]', "command", ("sleep", "5", "")),
        (COMMAND + 'stop_signal = " sigquit"', "stop_signal", signal.SIGQUIT),
        (COMMAND + 'health = ["./check", "-q"]', "health", ("./check", "-q")),
        (COMMAND + 'health = "http://[::1]:80/up"', "health", "http://[::1]:80/up"),
        (COMMAND + 'schedule = " */5  3\t* * mon-fri "', "schedule", "*/5 3 * * mon-fri"),
        (COMMAND + 'schedule = "@daily"', "schedule", "0 0 * * *"),
        (JOB + 'timeout = "1h"', "timeout", 3600),
        (JOB + 'timezone = "Europe/Lisbon"', "timezone", "Europe/Lisbon"),
        (SHOP, "slow_after", 5),
        (SHOP + 'slow_after = "off"', "slow_after", None),
        (SHOP + 'slow_after = "200ms"', "slow_after", 0.2),
    ],
)
def test_values_as_people_type_them(read, text, key, value):
    (app,) = read(text).values()
    assert getattr(app, key) == value


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('[apps.c]\ncommand = "celery worker"', "c.command: no shell reads it, so give a list of words"),
        ("[apps.c]\ncommand = []", "c.command: no shell reads it"),
        ('[apps.c]\ncommand = ["a", 1.10]', "write each word as text"),
        (SHOP + 'command = ["work"]', "shop.app: give `app` or `command`, not both"),
        (SHOP + 'schedule = "0 3 * * *"', "shop.schedule: is for a `command`"),
        (SHOP + 'health = ["./check"]', "is neither a path"),
        (SHOP + 'before_deploy = ["python", "manage.py"]', "should be a list of commands"),
        (SHOP + "slow_after = 0", 'greater than 0, or "off"'),
        (COMMAND + "threads = 2", "c.threads: is for a Python app that takes calls"),
        (COMMAND + "timeout = 2", "c.timeout: is for a job, and this command has no `schedule`"),
        (COMMAND + 'workers = "1-4"', "give one number"),
        (COMMAND + 'health = "/up"', "or a URL such as"),
        (COMMAND + 'health = "http://localhost:port/"', "Port could not be cast"),
        (COMMAND + 'stop_signal = "STOP"', "is not the name of a signal that ends a program"),
        (COMMAND + 'schedule = "0 3 * * * root"', "does not have cron's five fields"),
        (COMMAND + 'schedule = "0 25 * * *"', "has a bad hour"),
        (COMMAND + 'schedule = "0 3 30 2 *"', "has a bad day-of-month"),
        (JOB + "workers = 2", "c.workers: makes no sense for a job"),
        (JOB + 'timezone = "Lisbon"', "is not the name of a time zone"),
        (JOB + 'timezone = "Europe"', "is not the name of a time zone"),
        (SHOP + COMMAND + 'part_of = "shops"', "there is no app 'shops'; did you mean shop?"),
        (COMMAND + 'part_of = "c"', "a part of itself"),
        (SHOP + 'part_of = "c"\n' + COMMAND + 'part_of = "shop"', "c is itself a part of shop"),
        ('[defaults]\npart_of = "shop"\n' + SHOP, "defaults.part_of: belongs under"),
    ],
)
def test_a_mistake_names_its_cause(read, text, complaint):
    with pytest.raises(ConfigError, match=re.escape(complaint)):
        read(text)
