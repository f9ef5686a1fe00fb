"""TLS files are read again when they change."""

import socket
import ssl

import pytest

import certificates
from harness import eventually

SERVER = """
admin = "127.0.0.1:0"
tls_cert = "current/cert.pem"
tls_key = "current/key.pem"
tls_client_ca = "current/ca.pem"
"""


@pytest.fixture
def s(serve):
    s = serve(
        '[apps.one]\napp = "sample:app"', server=SERVER, env={"SUPERVISOR_ADMIN_TOKEN": "a"}, start=False
    )
    for name in ("old", "new"):
        (s.folder / name).mkdir()
        certificates.make(s.folder / name)
    (s.folder / "current").symlink_to("old")
    s.contexts = {name: context(s.folder / name) for name in ("old", "new")}
    return s.start()


def context(folder):
    made = ssl.create_default_context(cafile=folder / "ca.pem")
    made.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    made.set_alpn_protocols(["h2", "http/1.1"])
    return made


def connect(s, key, name):
    address = s.listeners[key].split(":")
    return s.contexts[name].wrap_socket(socket.create_connection(address, 60), server_hostname="localhost")


def in_use(s):
    """The sets of files by which each listener is trusted, and trusts its client."""

    def works(key, name):
        try:
            with connect(s, key, name) as client:
                client.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0")
                return client.selected_alpn_protocol() == "h2" and client.recv(1)
        except OSError:
            return False

    return [name for key in ("grpc", "http", "admin") for name in s.contexts if works(key, name)]


def test_a_swapped_link_is_followed_and_open_connections_go_on(s):
    assert in_use(s) == ["old"] * 3
    with connect(s, "http", "old") as kept:
        (s.folder / "next").symlink_to("new")
        (s.folder / "next").replace(s.folder / "current")
        eventually(lambda: in_use(s) == ["new"] * 3)
        kept.sendall(b"POST /one/pid HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert kept.recv(100).startswith(b"HTTP/1.1 200")


def test_a_pair_that_does_not_match_is_refused_and_the_old_one_stays(s):
    def replace(name):
        (s.folder / "old" / name).write_bytes((s.folder / "new" / name).read_bytes())

    replace("cert.pem")
    result = s.cli("reload")
    assert (result.returncode, "the key the certificate's own" in result.stderr) == (2, True)
    eventually(lambda: "keeping the old TLS certificate" in s.log())
    assert in_use(s) == ["old"] * 3
    replace("key.pem")
    replace("ca.pem")
    s.json("reload")
    assert in_use(s) == ["new"] * 3
