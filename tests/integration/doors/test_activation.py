"""An app takes over the sockets that systemd passed to its old server."""

from harness import SUPERVISOR, free_port, http_client

APP = '[apps.shop]\napp = "addressed:wsgi"\n'


def test_sockets_from_systemd_go_to_the_app_that_names_them(serve):
    address = f"127.0.0.1:{free_port()}"
    s = serve(listening := f'{APP}listen = ["unix:shop.sock", "{address}"]', start=False)
    path = s.folder / "shop.sock"
    connect = f"(until curl -s -o /dev/null {address}; do sleep 0.05; done) &"
    activate = ["systemd-socket-activate", "-l", path, "-l", address, "-E", "SCRATCH", SUPERVISOR, "serve"]
    s.start(command=["sh", "-c", f'{connect} exec "$0" "$@"', *activate])
    inode = path.stat().st_ino
    s.write(APP)
    assert s.cli("reload").returncode == 0
    s.upgrade()  # with sockets that nothing wants for now
    s.write(listening)
    assert s.cli("reload").returncode == 0
    for at in (address, f"unix:{path}"):
        with http_client(at) as http:
            assert http.get("/a").json()["PATH_INFO"] == "/a"
    s.stop()
    assert path.stat().st_ino == inode
