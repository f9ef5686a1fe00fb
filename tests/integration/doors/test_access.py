"""Tokens, TLS, browsers, and what one app can see of another."""

import contextlib
import json
import os
import ssl

import grpc
import httpx
import psutil
import pytest

import certificates
from app_supervisor import Client
from harness import ANY_PORTS, eventually, failure, run

ONE = '[apps.one]\napp = "sample:app"\n'


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def test_a_token_guards_the_doors_and_reaches_no_app(serve):
    server = 'token_file = "tokens"'
    s = serve(ONE, server=server, env={"SUPERVISOR_TOKEN": "t0ken-env"}, start=False)
    (s.folder / "tokens").write_bytes(b"\xef\xbb\xbft0ken-file\r\n")
    s.start()
    for headers in ({}, bearer("wrong"), {"Authorization": "t0ken-file"}, {"Authorization": b"Bearer \xff"}):
        assert s.http.post("/one/record", json="ran", headers=headers).status_code == 401
        assert s.http.post("/nope/record", headers=headers).status_code == 401
    assert s.http.get("/openapi.json").status_code == 401
    assert failure(s.call, "one", "record", "ran").code == "UNAUTHENTICATED"
    assert (
        failure(list, s.stream("one", "record", "ran", metadata=bearer("wrong"))).reason == "unauthenticated"
    )
    assert s.notes("ran") == []
    with Client(s.listeners["grpc"], token="t0ken-env") as client:
        seen = [client.call("one", "about"), s.http.post("/one/about", headers=bearer("t0ken-file")).json()]
    for child in s.front.children():
        with contextlib.suppress(psutil.NoSuchProcess):  # git, which is asked for the commit, soon exits
            seen.append(child.environ())
    assert "t0ken" not in json.dumps(seen) + s.log()
    assert s.cli("call", "one", "echo", "1").stdout == "1\n"

    (s.folder / "tokens").write_text("")
    assert s.cli("reload").returncode == 2
    assert s.http.post("/one/pid", headers=bearer("t0ken-file")).status_code == 200
    (s.folder / "tokens").write_text("rotated\n")
    s.json("reload")
    assert [
        s.http.post("/one/pid", headers=bearer(token)).status_code for token in ("t0ken-file", "rotated")
    ] == [401, 200]


@pytest.mark.parametrize("key", ["grpc", "http", "metrics"])
def test_listening_beyond_loopback_needs_a_credential_or_saying_so(serve, key):
    ports = ANY_PORTS.replace(f'{key} = "127.0.0.1', f'{key} = "0.0.0.0')
    result = serve(ONE, ports=ports, start=False).cli("serve")
    assert (result.returncode, f"server.{key}: 0.0.0.0:0 is beyond loopback" in result.stderr) == (2, True)
    assert serve(ONE, ports=ports, server="allow_unauthenticated = true", start=False).json("check")["ok"]
    assert serve(ONE, ports=ports, env={"SUPERVISOR_TOKEN": "t"}, start=False).json("check")["ok"]
    assert serve(ONE, ports=ports, env={"SUPERVISOR_TOKEN": ""}, start=False).cli("check").returncode == 2


def test_a_web_page_cannot_call_a_loopback_door(serve):
    s = serve(ONE, server='allowed_hosts = ["apps.example"]')
    door = s.listeners["http"]
    for headers in (
        {"Origin": "https://evil.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "evil.example", "Origin": "http://evil.example"},
        {"Host": "127.0.0.1.evil.example"},
    ):
        assert s.http.post("/one/record", json="ran", headers=headers).status_code == 401
    assert s.notes("ran") == []
    for headers in (
        {"Origin": f"http://{door}"},
        {"Host": "LOCALHOST:1"},
        {"Host": "[::1]:1"},
        {"Host": "apps.example"},
    ):
        assert s.http.post("/one/pid", headers=headers).status_code == 200
    assert s.probes.get("/", headers={"Host": "evil.example"}).status_code == 401


def test_admin_over_tcp_needs_its_own_token_and_is_logged(serve):
    tcp = 'admin = "127.0.0.1:0"'
    assert "server.admin: needs" in serve(ONE, server=tcp, start=False).cli("serve").stderr
    same = {"SUPERVISOR_TOKEN": "t", "SUPERVISOR_ADMIN_TOKEN": "t"}
    assert "must differ" in serve(ONE, server=tcp, env=same, start=False).cli("serve").stderr
    s = serve(ONE, server=tcp, env={"SUPERVISOR_TOKEN": "door", "SUPERVISOR_ADMIN_TOKEN": "adm1n"})

    def remote(token, *command):
        return run(
            *command, "--admin", s.listeners["admin"], env={**os.environ, "SUPERVISOR_ADMIN_TOKEN": token}
        )

    commands = ["status", "reload", "logs", "incidents", "call one", "call one pid"]
    for command in commands + [f"{verb} one" for verb in ("restart", "stop", "start", "stacks")]:
        result = remote("door", *command.split())
        assert (result.returncode, "admin token is wrong" in result.stderr) == (1, True), command
    assert s.app("one")["restarts"] == 0
    assert remote("adm1n", "restart", "one").returncode == 0
    assert "adm1n" not in remote("adm1n", "call", "one", "about").stdout
    eventually(lambda: "admin: restart, from ipv4:127.0.0.1" in s.log())


@pytest.mark.parametrize("mutual", [False, True])
def test_tls(serve, mutual):
    server = (
        'tls_cert = "cert.pem"\ntls_key = "key.pem"\nadmin = "127.0.0.1:0"\n'
        + 'tls_client_ca = "ca.pem"' * mutual
    )
    s = serve(ONE, server=server, env={"SUPERVISOR_ADMIN_TOKEN": "a"}, start=False)
    certificates.make(s.folder)
    ca, key, cert = (s.folder / f"{name}.pem" for name in ("ca", "key", "cert"))
    s.start()
    assert failure(s.call, "one", "pid").reason == "connection_failed"
    for shown in (False, True):
        context = ssl.create_default_context(cafile=ca)
        if shown:
            context.load_cert_chain(cert, key)
        credentials = grpc.ssl_channel_credentials(
            *(path.read_bytes() for path in [ca, key, cert][: 1 + 2 * shown])
        )
        with (
            Client(s.listeners["grpc"], tls=credentials) as client,
            httpx.Client(verify=context, trust_env=False) as http,
        ):
            url = f"https://{s.listeners['http']}/one/echo"
            if mutual and not shown:
                assert failure(client.call, "one", "echo", 1).reason == "connection_failed"
                with pytest.raises(httpx.TransportError):
                    http.post(url, json=1)
            else:
                assert client.call("one", "echo", 1) == http.post(url, json=1).json() == 1
    admin = s.listeners["admin"].replace("127.0.0.1", "localhost")
    assert s.json("status", "--admin", admin, "--tls-ca", ca, "--tls-cert", cert, "--tls-key", key)["apps"]


def test_an_app_sees_its_own_env_and_no_others(serve):
    apps = """
        [apps.one]
        app = "sample:app"
        env = { MINE = "s3cret-one", TZ = "Asia/Tokyo" }
        env_file = "one.env"
        [apps.two]
        app = "sample:app"
        env = { THEIRS = "$MINE" }
        [apps.narrow]
        app = "sample:app"
        pass_env = ["AWS_*", "SCRATCH"]
    """
    s = serve(apps, env={"AWS_REGION": "here", "OTHER": "x"}, start=False)
    (s.folder / "one.env").write_text("FROM_FILE='s3cret ${HOME}'\n")
    s.start()
    one, two, narrow = (s.call(name, "about")["env"] for name in ("one", "two", "narrow"))
    assert one.items() >= {"MINE": "s3cret-one", "FROM_FILE": "s3cret ${HOME}", "OTHER": "x"}.items()
    assert psutil.Process(s.app("one")["pid"]).environ()["TZ"] == "Asia/Tokyo"
    assert (two["THEIRS"], two.get("TZ")) == ("$MINE", os.environ.get("TZ"))
    assert "s3cret" not in json.dumps([two, narrow])
    assert ("AWS_REGION" in narrow, "PATH" in narrow, "OTHER" in narrow) == (True, True, False)
    assert "OTHER" not in psutil.Process(s.app("narrow")["pid"]).environ()


def test_a_stranger_cannot_attach_as_a_worker(pair):
    s = pair()
    paths = {connection.laddr for connection in s.front.net_connections("unix")}
    assert {os.path.basename(path) for path in paths if path} == {"admin.sock"}, "links have no address"
    assert s.call("one", "echo", 1) == 1
