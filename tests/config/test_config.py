"""apps.toml, as people write it and miswrite it."""

import json
import tomllib

import jsonschema
import pytest

from app_supervisor.config import ConfigError
from app_supervisor.config.loading import load
from app_supervisor.config.settings import AppSettings, ServerSettings, TemporalSettings
from app_supervisor.reporting.status.metrics import FAMILIES
from harness import APPS, ROOT, run

SMALLEST = '[apps.a]\napp = "m:app"\n'


@pytest.fixture
def read(tmp_path):
    def read(text, **files):
        for name, content in {"apps.toml": text, **files}.items():
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(str(tmp_path / "apps.toml"))

    return read


def test_the_smallest_file_has_the_documented_defaults(read, tmp_path):
    config = read(SMALLEST)
    app = config.apps["a"]
    assert (config.server.grpc, config.server.state_dir) == ("127.0.0.1:50051", str(tmp_path / ".supervisor"))
    assert (app.directory, app.timeout, app.hang_timeout, app.max_message) == (
        str(tmp_path),
        60,
        10,
        64 << 20,
    )


def test_defaults_durations_and_sizes(read):
    app = read(
        '[defaults]\ntimeout = "2m"\nthreads = 3\nenv = { A = "1", B = 2 }\n'
        + SMALLEST
        + 'threads = 4\nhang_timeout = "500 ms"\nmax_memory = "1.5GiB"\nmax_body = "2 MB"\nenv = { A = true }'
    ).apps["a"]
    assert (app.timeout, app.threads, app.hang_timeout) == (120, 4, 0.5)
    assert (app.max_memory, app.max_body, app.env) == (3 << 29, 2_000_000, {"A": "true", "B": "2"})


def test_a_file_saved_on_windows_reads_the_same(read):
    env = 'A=pa$$word${HOME}\nexport B="two words"\n# a comment\nC=\n'
    text = SMALLEST + 'env_file = "env"\nenv = { D = "$A" }\n'
    clean = read(text, env=env)
    assert clean.apps["a"].env == {"A": "pa$$word${HOME}", "B": "two words", "C": "", "D": "$A"}
    text, env = (content.replace("\n", "\r\n").encode("utf-8-sig") for content in (text, env))
    assert read(text, env=env) == clean


def test_every_mistake_is_named_at_once(read):
    text = """
        [sever]
        [server]
        http = "8080"
        timeout = 3
        [defaults]
        max_calls = 0
        [apps.a]
        app = "geocoder.py"
        hang_timout = 3
        timeout = "soon"
        preload = "pandas"
        env = { SECRET = 1.10 }
        [apps.b]
        directory = "nowhere"
        [apps."c d"]
    """
    with pytest.raises(ConfigError) as raised:
        read(text)
    problems = dict(line.split(": ", 2)[1:] for line in str(raised.value).splitlines())
    assert problems.pop("sever") == "unknown key; did you mean server?"
    assert problems.pop("apps.a.hang_timout") == "unknown key; did you mean hang_timeout?"
    assert problems.pop("server.timeout") == "belongs under [apps.NAME] or [defaults]"
    assert "not a duration" in problems.pop("apps.a.timeout")
    assert set(problems) == {
        *("server.http", "defaults.max_calls", "apps.a.app", "apps.a.preload", "apps.a.env.SECRET"),
        *("apps.b.app", "apps.b.directory", "apps.'c d'"),
    }


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "there are no apps"),
        ("apps = 3", "should be a table"),
        ("[apps]\napp = 'm:app'", "should be a table"),
        (SMALLEST.encode("utf-16"), "not UTF-8"),
        ("[apps.a]\napp = \u201cm:app\u201d", "line 2.*plain quotes"),
        (SMALLEST * 2, "twice"),
        ("a = " + "[" * 5000, "nest"),
        (SMALLEST + "bind = '127.0.0.1:8000'", "bind: unknown key; use listen"),
        (SMALLEST + "max-requests = 100", "use recycle_memory or recycle_after"),
        (SMALLEST + "preload = true", "set preload_app = true"),
        ("[server]\nport = 1\n" + SMALLEST, "server.port: unknown key$"),
        (SMALLEST + "timeout = inf", "not a duration"),
        (SMALLEST + "workers = '4-1'", "or a range such as"),
        (SMALLEST + "workers = 0", "a number from 1"),
        (SMALLEST + "workers = '1-2'\nexclusive = true", "`workers` must be 1"),
        (SMALLEST + "health = 'http://localhost/healthz'", "neither a path"),
        (SMALLEST + "timeout = true", "not a duration"),
        (SMALLEST + "max_memory = '512M'", "not a size"),
        (SMALLEST + "python = 'no/python'", "no program"),
        (SMALLEST + "user = 'no-such-user'", "no user"),
        (SMALLEST + "env_file = 'bad.env'", "line 3 of .* is not NAME=value"),
        (SMALLEST + "hosts = ['https://x']", "not a host name"),
        ("[defaults]\nhosts = ['x']\n" + SMALLEST + "[apps.b]\napp = 'm:app'", "x already belongs to a"),
        ("[server]\ntls_cert = 'bad.env'\n" + SMALLEST, "go together"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_mistake_names_its_cause(read, text, complaint):
    with pytest.raises(ConfigError, match=complaint) as raised:
        read(text, **{"bad.env": "A=1\n\nhunter2 oops\n"})
    assert "hunter2" not in str(raised.value)


@pytest.mark.long
def test_check_imports_each_app_and_runs_no_lifespan(serve):
    s = serve('[apps.good]\napp = "sample:app"\n[apps.bad]\napp = "sample:nope"', start=False)
    result = s.cli("check")
    assert result.returncode == 1
    assert "good: ok (echo, " in result.stdout
    assert "bad: failed\nmodule sample has no attribute 'nope'" in result.stdout
    s.write('[apps.good]\napp = "sample:app"')
    assert s.json("check")["ok"]
    assert s.notes("sample.life") == []
    s.write('[apps.good]\napp = "sample:app"\ntimeouts = { ecko = 1 }')
    assert "`timeouts` names ecko" in s.cli("check").stdout
    s.write('[apps.good]\nap = "sample:app"')
    assert [s.cli(command).returncode for command in ("check", "serve")] == [2, 2]
    assert run("check", "--apps", APPS / "missing.toml").returncode == 2


def test_the_shipped_schema_is_current_and_fits_the_shipped_files():
    schema = json.loads((ROOT / "docs/apps.schema.json").read_text())
    assert schema == json.loads(run("check", "--schema").stdout)
    for path in [*ROOT.glob("examples/**/apps.toml"), *ROOT.glob("deploy/**/apps.toml")]:
        jsonschema.validate(tomllib.loads(path.read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"apps": {"a": {"ap": "m:app"}}}, schema)


def test_every_key_and_metric_is_documented():
    keys, metrics = ((ROOT / "docs" / name).read_text() for name in ("configuration.md", "metrics.md"))
    for table in (ServerSettings, AppSettings, TemporalSettings):
        assert [key for key in table.model_fields if f"| `{key}` |" not in keys] == []
    assert [name for name, *_ in FAMILIES if f"| `supervisor_{name}" not in metrics] == []
