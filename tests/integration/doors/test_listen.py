"""An app's own addresses, and Unix sockets."""

import contextlib
import os
import socket
import ssl
import sys
from http.client import HTTPConnection

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from websockets.sync.client import unix_connect

import certificates
from app_protos import admin_pb2
from app_supervisor import Client
from app_supervisor.config import ConfigError
from app_supervisor.config.loading import load
from harness import (
    APPS,
    SUPERVISOR,
    Supervisor,
    background,
    eventually,
    failure,
    free_address,
    http_client,
    run,
)

sys.path.insert(0, str(APPS))
from lab_pb2 import Note
from lab_pb2_grpc import LabStub

ANY = "127.0.0.1:0"


def table(name, listen, more="", app="addressed:wsgi"):
    return f'[apps.{name}]\napp = "{app}"\nlisten = {listen!r}\nenv.WHO = "{name}"\n{more}\n'


def get(address, path="/", **headers):
    with http_client(address) as http:
        return http.get(path, headers=headers)


def who(address):
    """The app that answers there, or None if nothing listens."""
    with contextlib.suppress(httpx.TransportError):
        return get(address).headers.get("who")


def reload(s, *tables):
    s.write("".join(tables))
    return s.admin("Reload", response=admin_pb2.ReloadResponse)["failed"]


def unix_server(path):
    server = socket.socket(socket.AF_UNIX)
    server.bind(str(path))
    server.listen()
    return server


@contextlib.contextmanager
def under_load(*addresses):
    """Every request, each on a new connection, must succeed throughout the block."""
    going = [True]

    def keep_asking():
        while going:
            for address in addresses:
                get(address).raise_for_status()

    asking = background(keep_asking)
    try:
        yield
    finally:
        going.clear()
        asking.result()


@pytest.fixture(scope="module")
def shared(serve_for_module):
    return serve_for_module(
        table("all", [ANY, "unix:all.sock", "0.0.0.0:0"], app="addressed:everything")
        + table("lab", ANY, app="lab:aio")
        + table("async", ["unix:async.sock"], 'root_path = "/api"', app="addressed:asgi")
        + '[apps.other]\napp = "sample:app"\n'
    )


def test_it_serves_the_web_routes_at_the_root_and_no_handler_or_other_app(shared):
    for address in shared.app("all")["listen"]:
        with http_client(address.replace("0.0.0.0", "127.0.0.1")) as http:
            for path in ("/secret", "/all/secret", "/other/echo", "/openapi.json", "/metrics"):
                reply = http.post(path, headers={"host": "shop.example", "origin": "https://else.example"})
                assert (reply.json()["SCRIPT_NAME"], reply.json()["PATH_INFO"]) == ("", path)
    assert shared.http.post("/all/secret").json() == "from a handler"
    assert get(shared.app("lab")["listen"][0], "/openapi.json").status_code == 404


def test_it_serves_the_servicers_of_two_apps_that_offer_one_service(shared):
    for name, address in [(app, at) for app in ("all", "lab") for at in shared.app(app)["listen"][:2]]:
        with grpc.insecure_channel(address) as channel:
            assert LabStub(channel).One(Note(act="pid")).count == shared.app(name)["pid"]
            listed = ProtoReflectionDescriptorDatabase(channel).get_services()
            assert "lab.v1.Lab" in listed and not [one for one in listed if "Gateway" in one]
            check = health_pb2_grpc.HealthStub(channel).Check
            assert check(health_pb2.HealthCheckRequest()).status == health_pb2.HealthCheckResponse.SERVING
            with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
                check(health_pb2.HealthCheckRequest(service="other"))
        with Client(address) as gateway:
            assert failure(gateway.call, "all", "secret").code == "UNIMPLEMENTED"


def test_an_asgi_app_sees_a_unix_socket_and_a_root_path_as_under_uvicorn(shared):
    path = f"{shared.folder}/async.sock"
    assert os.stat(path).st_mode & 0o777 == 0o666
    seen = {"path": "/api/x", "root_path": "/api", "scheme": "http", "server": [path, None], "client": None}
    assert get(f"unix:{path}", "/x").json() == seen
    proxied = get(f"unix:{path}", "/x", **{"x-forwarded-for": "192.0.2.7", "x-forwarded-proto": "https"})
    assert proxied.json() == seen | {"scheme": "https", "client": ["192.0.2.7", 0]}
    with unix_connect(path, "ws://localhost/chat") as websocket:
        assert websocket.recv() == "/api/chat"


def test_status_and_check_show_the_addresses(shared):
    assert f"lab listens on {shared.app('lab')['listen'][0]}" in shared.cli("status").stdout
    checked = shared.cli("check")
    assert checked.returncode == 0 and f"listens on unix:{shared.folder}/async.sock" in checked.stdout


def test_a_token_applies_unless_the_app_judges_and_https_has_the_servers_certificate(serve, tmp_path):
    certificates.make(tmp_path)
    s = serve(
        table("guarded", [ANY, f"https://{ANY}"], app="addressed:everything")
        + table("open", ANY, 'auth = "app"', app="addressed:everything"),
        folder=tmp_path,
        server='tls_cert = "cert.pem"\ntls_key = "key.pem"',
        env={"SUPERVISOR_TOKEN": "sesame"},
    )
    (plain, secure), (unguarded,) = s.app("guarded")["listen"], s.app("open")["listen"]
    assert [get(at).status_code for at in (plain, unguarded)] == [401, 200]
    trusting = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    with http_client(secure, trusting, http2=True) as http:
        reply = http.get("/", headers={"authorization": "Bearer sesame"})
        assert (reply.http_version, reply.json()["wsgi.url_scheme"]) == ("HTTP/2", "https")
    trust = grpc.ssl_channel_credentials((tmp_path / "ca.pem").read_bytes())
    with grpc.secure_channel(secure.removeprefix("https://"), trust) as channel:
        assert LabStub(channel).One(Note(text="a"), metadata=[("authorization", "Bearer sesame")]).text == "a"
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            LabStub(channel).One(Note())
    with grpc.insecure_channel(unguarded) as channel:
        assert LabStub(channel).One(Note(text="b")).text == "b"


def test_reload_adds_moves_swaps_and_removes_listeners(serve):
    first, second = free_address(), free_address()
    s = serve(table("a", []))
    path = s.folder / "a.sock"
    assert not reload(s, table("a", [first, f"unix:{path}"]), table("b", second))
    assert [who(first), who(f"unix:{path}"), who(second)] == ["a", "a", "b"]

    slow = background(get, f"unix:{path}", "/wait/gate")
    s.noted("gate")
    with under_load(first, second), http_client(first) as kept_alive:
        assert kept_alive.get("/").headers["who"] == "a"
        assert not reload(s, table("a", second), table("b", first))
        assert [who(first), who(second), path.exists()] == ["b", "a", False]
        wide = second.replace("127.0.0.1", "0.0.0.0")
        assert not reload(s, table("a", wide), table("renamed", first))
        assert [who(first), who(second.replace(".0.1", ".0.2"))] == ["renamed", "a"]
        assert kept_alive.get("/").headers["who"] == "renamed"
    s.open_gate("gate")
    assert slow.result().status_code == 200

    assert not reload(s, table("a", []))
    eventually(lambda: not who(first) and not who(second))
    for address in (first, second):  # so the parent has let go of them too
        eventually(lambda at=address: socket.socket().connect_ex(("127.0.0.1", int(at[10:]))))


def test_a_failed_deploy_keeps_the_old_address_and_gives_up_the_new(serve):
    old, new = free_address(), free_address()
    s = serve(table("a", old))
    with under_load(old):
        assert "broken" in reload(s, table("a", new, "env.BROKEN = 1"))["a"]
    assert (who(new), s.app("a")["listen"]) == (None, [old])


def test_an_address_in_use_fails_that_app_alone_until_it_is_free(serve, tmp_path):
    (tmp_path / "plain").write_text("mine")
    unix_server(tmp_path / "stale.sock").close()
    with socket.create_server(("127.0.0.1", 0)) as taken, unix_server(tmp_path / "live.sock"):
        address, inode = f"127.0.0.1:{taken.getsockname()[1]}", (tmp_path / "live.sock").stat().st_ino
        lazy = "required = false\nidle_timeout = 60"
        tables = [table("port", address), table("live", "unix:live.sock", lazy), table("file", "unix:plain")]
        s = serve("".join(tables) + table("stale", "unix:stale.sock"), folder=tmp_path)
        problems = {
            name: eventually(lambda n=name: s.app(n)["start_error"]) for name in ("port", "live", "file")
        }
        assert problems["port"] == f"apps.port.listen: can't listen on {address}: Address already in use"
        assert "live.sock: Address already in use" in problems["live"] and "not a socket" in problems["file"]
        assert ((tmp_path / "live.sock").stat().st_ino, (tmp_path / "plain").read_text()) == (inode, "mine")
        failed = reload(s, table("stale", address), table("live", "unix:live.sock", lazy))
        assert list(failed) == ["stale"] and address in failed["stale"]
        assert who(f"unix:{tmp_path}/stale.sock") == "stale"
    eventually(lambda: who(f"unix:{tmp_path}/live.sock") == "live")


def test_an_app_takes_over_its_old_servers_address_without_refusing_a_connected_caller(serve):
    address = free_address()
    with socket.create_server(("127.0.0.1", int(address.rpartition(":")[2]))):
        s = serve(table("a", address, "max_backoff = 60"))
        eventually(lambda: "trying again in 0.8 s" in s.log())
    eventually(lambda: s.app("a")["listen"])
    assert who(address) == "a"


def test_listeners_outlive_restarts_upgrades_and_a_lost_front(serve):
    s = serve(table("a", ANY))
    assert not reload(s, table("a", [ANY, "unix:a.sock"]), table("b", ANY, "exclusive = true"))
    addresses = [*s.app("a")["listen"], *s.app("b")["listen"]]
    idle = HTTPConnection("localhost")
    idle.sock = socket.socket(socket.AF_UNIX)
    idle.sock.connect(f"{s.folder}/a.sock")
    with under_load(*addresses):
        s.restart("a")
        s.upgrade()
    eventually(lambda: len(s.fronts()) == 1)
    with contextlib.closing(idle):
        idle.request("GET", "/")
        assert idle.getresponse().headers["who"] == "a"
    (front := s.front).kill()
    eventually(lambda: not front.is_running())
    assert list(map(who, addresses)) == ["a", "a", "b"]
    (s.folder / "a.sock").unlink()
    assert s.cli("restart", "a").returncode == 0 and who(addresses[1]) == "a"
    s.stop()
    assert not (s.folder / "a.sock").exists()


def test_an_upgrade_gives_the_servers_port_to_an_app(serve):
    s = serve(
        table("a", []), ports=f'grpc = "{ANY}"\nmetrics = "{ANY}"\nhttp = "{(address := free_address())}"'
    )
    s.file.write_text(s.file.read_text().replace(address, ANY).replace("[]", f'"{address}"'))
    assert "until `supervisor upgrade`" in s.cli("reload").stdout
    s.upgrade()
    assert who(address) == "a"


def test_shutdown_closes_the_address_and_finishes_its_requests(serve):
    s = serve(table("a", address := free_address()))
    slow = background(get, address, "/wait/gate")
    s.noted("gate")
    s.process.terminate()
    eventually(lambda: not who(address))
    assert s.app("a")["calls_in_flight"] == 1
    s.open_gate("gate")
    assert (slow.result().status_code, s.process.wait(30)) == (200, 0)


def test_dev_serves_it_too(serve):
    s = serve(table("a", ANY), start=False).start(command=(SUPERVISOR, "dev", "a"))
    assert who(s.app("a")["listen"][0]) == "a"


def test_ipv6_beside_ipv4_and_a_path_too_long_for_a_socket_address(serve, tmp_path, monkeypatch):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this host has no IPv6")
    (deep := tmp_path / ("d" * 120)).mkdir()
    monkeypatch.chdir(deep)
    unix_server("a.sock").close()
    port = free_address()[10:]
    s = serve(table("a", [f"[::]:{port}", f":{port}", f"unix:{deep}/a.sock"]))
    assert [get(f"{host}:{port}").json()["REMOTE_ADDR"] for host in ("[::1]", "127.0.0.1")] == [
        "::1",
        "127.0.0.1",
    ]
    s.upgrade()
    assert (who("unix:a.sock"), os.listdir(deep)) == ("a", ["a.sock"])


def test_the_servers_listeners_on_unix_sockets(serve, tmp_path):
    unix_server(tmp_path / "http.sock").close()
    ports = "".join(f'{key} = "unix:{key}.sock"\n' for key in ("grpc", "http", "metrics", "admin"))
    apps, env = '[apps.one]\napp = "sample:app"', {"SUPERVISOR_ADMIN_TOKEN": "sesame"}
    s = serve(apps, folder=tmp_path, ports=ports, env=env)
    for _ in ("before an upgrade", "and after"):
        assert s.call("one", "echo", 1) == s.http.post("/one/echo", json=1).json() == 1
        assert s.probes.get("/metrics").status_code == 200
        assert "token is wrong" in run("status", "--admin", s.listeners["admin"]).stderr
        assert run("upgrade", "--admin", s.listeners["admin"], env=s.env).returncode == 0
    second = Supervisor(tmp_path, apps, ports=ports, env=env).cli("serve", "--state-dir", tmp_path / "else")
    assert second.returncode == 1 and "server.grpc: can't listen on unix:" in second.stderr
    s.stop()
    assert not list(tmp_path.glob("*.sock"))


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (table("a", 8000), "apps.a.listen: should be an address"),
        (table("a", "localhost"), "'localhost' is not an address, such as"),
        (table("a", "https://unix:a.sock"), "is not an address"),
        (table("a", "unix:"), "a path can't be empty"),
        (table("a", "https://0.0.0.0:443"), "needs tls_cert and tls_key"),
        (table("a", "[::]:1") + table("b", "[::1]:1"), "apps.b.listen: [::1]:1 is in use by apps.a"),
        (table("a", ["unix:x", "unix:./x"]), "is in use by apps.a"),
        (table("a", "0.0.0.0:50051"), "is in use by server.grpc, at 127.0.0.1:50051"),
        (table("a", [], 'root_path = "api"'), "'api' is not the start of a URL's path"),
    ],
)
def test_a_mistake_is_named(tmp_path, tables, message):
    (tmp_path / "apps.toml").write_text(tables)
    with pytest.raises(ConfigError) as raised:
        load(str(tmp_path / "apps.toml"))
    assert message in str(raised.value)
