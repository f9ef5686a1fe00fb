"""The files under deploy/, as far as they can be run with no init system, container engine or kubelet."""

import contextlib
import json
import os
import shlex
import subprocess
import tomllib

import httpx
import psutil
import pytest

import certificates
from harness import ROOT, SUPERVISOR, alive, eventually, free_port
from programs import server, sh

DEPLOY = ROOT / "deploy"
DOCKERFILE = [
    line.split(" ", 1)
    for line in (DEPLOY / "docker/Dockerfile").read_text().splitlines()
    if line[:1].isupper()
]
IMAGE = dict(DOCKERFILE)
ENV = os.environ | {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "SUPERVISOR_TOKEN": "sesame"}


def test_systemd_accepts_the_unit(tmp_path):
    unit = (DEPLOY / "systemd/app-supervisor.service").read_text()
    (path := tmp_path / "app-supervisor.service").write_text(
        unit.replace("/srv/venv/bin/supervisor", SUPERVISOR)
    )
    socket = path.with_suffix(".socket")
    socket.write_text((DEPLOY / "systemd" / socket.name).read_text())
    verified = subprocess.run(["systemd-analyze", "verify", path, socket], capture_output=True, text=True)
    assert (verified.returncode, verified.stderr) == (0, "")


def test_compose_accepts_its_file():
    command = ["docker-compose", "-f", DEPLOY / "docker/compose.yaml", "config", "--format", "json"]
    services = json.loads(sh(*command, env=os.environ | {"SUPERVISOR_TOKEN": "sesame"}))["services"]
    build = services["supervisor"]["build"]
    assert os.path.samefile(f"{build['context']}/{build['dockerfile']}", DEPLOY / "docker/Dockerfile")
    assert os.path.samefile(services["prometheus"]["volumes"][0]["source"], DEPLOY / "prometheus")


def at_srv(srv, script, *namespaces):
    """All that the image adds is under /srv, so a folder that is mounted there stands for it."""
    export = f"export {IMAGE['ENV']}"
    return ["unshare", "--mount", *namespaces, "sh", "-ec", f"mount --bind {srv} /srv; {export}; {script}"]


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """The Dockerfile's steps, with this host's Debian in place of its base."""
    context, srv = tmp_path_factory.mktemp("context"), tmp_path_factory.mktemp("srv")
    srv.chmod(0o755)
    sent = [line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")]
    sh("cp", "-r", "--parents", *sent, context, cwd=ROOT)
    for step, rest in DOCKERFILE:
        if step == "COPY":
            source, target = rest.split()
            sh(*at_srv(srv, f"mkdir -p $(dirname {target}); cp -rT {source} {target}"), cwd=context, env=ENV)
        elif step == "RUN":
            sh(*at_srv(srv, rest), env=ENV)
    return srv


@contextlib.contextmanager
def container(srv):
    """The entry point as PID 1, as the image's user, with a network that has only its own loopback."""
    user, group = IMAGE["USER"].split(":")
    as_user = ["setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups", "--no-new-privs"]
    entry = shlex.join([*as_user, *json.loads(IMAGE["ENTRYPOINT"]), *json.loads(IMAGE["CMD"])])
    script = f"ip link set lo up; mount -t tmpfs tmp /tmp; cd {IMAGE['WORKDIR']}; exec {entry}"
    command = at_srv(srv, script, "--net", "--pid", "--mount-proc", "--kill-child")
    with subprocess.Popen(command, env=ENV) as outer:
        (front,) = eventually(psutil.Process(outer.pid).children)

        def inside(*command):
            """Its output if it succeeds."""
            enter = ["nsenter", "-t", str(front.pid), "--mount", "--net", "--pid", "--wd", *as_user]
            env = {"PATH": f"/srv/venv/bin:{ENV['PATH']}"}
            done = subprocess.run([*enter, *command], env=env, capture_output=True, text=True)
            return done.returncode == 0 and (done.stdout or True)

        try:
            eventually(lambda: front.name() == "supervisor")
            yield front, inside
            front.terminate()
            assert outer.wait(60) == 0
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                front.kill()


def fetch(inside, url, *options):
    return inside("curl", "--silent", "--fail", f"http://127.0.0.1:{url}", *options)


def test_the_image_serves_as_pid_1_and_not_as_root(image):
    with container(image) as (front, inside):
        eventually(lambda: inside(*json.loads(IMAGE["HEALTHCHECK"].removeprefix("CMD"))))
        assert front.uids().real == 10001 and inside("cat", "/proc/1/comm") == "supervisor\n"
        assert not fetch(inside, "8080/orders/get", "-d", "1")
        assert "kettle" in fetch(inside, "8080/orders/get", "-d", "1", "-H", "Authorization: Bearer sesame")
        assert "supervisor_app_up" in fetch(inside, "9464/metrics", "-H", "Host: supervisor:9464")
        assert inside("sh", "-c", "sleep 0.1 & supervisor restart geocoder --force")  # which leaves orphans
        eventually(lambda: all(alive(child.pid) for child in front.children()))
        assert "38.72" in inside("supervisor", "call", "geocoder", "lookup", '{"text": "Lisbon"}')


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    certificates.make(folder := tmp_path_factory.mktemp("kubernetes"))
    (folder / "tokens").write_text('sesame,admin,1,"system:masters"\n')
    store, peer, port = free_port(), f"http://127.0.0.1:{free_port()}", free_port()
    etcd = {
        "data-dir": folder / "etcd",
        **dict.fromkeys(("listen-client-urls", "advertise-client-urls"), f"http://127.0.0.1:{store}"),
        **dict.fromkeys(("listen-peer-urls", "initial-advertise-peer-urls"), peer),
        "initial-cluster": f"default={peer}",
    }
    api = {
        **dict.fromkeys(("bind-address", "advertise-address"), "127.0.0.1"),
        **dict.fromkeys(("service-account-key-file", "service-account-signing-key-file"), folder / "key.pem"),
        "secure-port": port,
        "etcd-servers": f"http://127.0.0.1:{store}",
        "tls-cert-file": folder / "cert.pem",
        "tls-private-key-file": folder / "key.pem",
        "token-auth-file": folder / "tokens",
        "service-account-issuer": "test",
        "service-cluster-ip-range": "10.0.0.0/24",
        "endpoint-reconciler-type": "none",
    }
    url, headers = f"https://127.0.0.1:{port}", {"authorization": "Bearer sesame"}
    with (
        server("etcd", *(f"--{name}={value}" for name, value in etcd.items()), port=store),
        server("kube-apiserver", *(f"--{name}={value}" for name, value in api.items()), port=port),
    ):
        eventually(
            lambda: httpx.get(f"{url}/readyz", headers=headers, verify=False, timeout=60).is_success, 120
        )
        flags = [f"--server={url}", "--token=sesame", f"--certificate-authority={folder}/ca.pem"]
        flags += [f"--cache-dir={folder}/cache", "--namespace=apps", "--warnings-as-errors"]
        yield lambda *arguments, **options: sh("kubectl", *flags, *arguments, **options)


def test_an_api_server_accepts_the_manifests_and_the_image_runs_as_they_say(kubectl, image):
    kubectl("create", "namespace", "apps")
    kubectl("label", "namespace", "apps", "pod-security.kubernetes.io/warn=restricted")
    manifests = sh("kustomize", "build", DEPLOY / "kubernetes")
    applied = json.loads(kubectl("apply", "--validate=strict", "-f", "-", "-o", "json", input=manifests))
    kinds = {item["kind"]: item for item in applied["items"]}
    template = kinds["Deployment"]["spec"]["template"]
    assert kinds["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == template["metadata"]["labels"]
    assert kinds["Service"]["spec"]["selector"] == template["metadata"]["labels"]
    assert template["spec"]["volumes"][0]["configMap"]["name"] == kinds["ConfigMap"]["metadata"]["name"]

    (pod := image.with_name("pod")).mkdir()
    sh("cp", "-aT", image, pod)
    (pod / "config/apps.toml").write_text(kinds["ConfigMap"]["data"]["apps.toml"])
    (pod / "secrets").mkdir()
    for name in ("token", "admin-token"):
        (pod / "secrets" / name).write_text(name)
    (spec,) = template["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in spec["ports"]}

    def passes(inside, probe):
        return fetch(inside, f"{ports[spec[probe]['httpGet']['port']]}{spec[probe]['httpGet']['path']}")

    with container(pod) as (_, inside):
        eventually(lambda: passes(inside, "startupProbe"))
        admin = ["--admin", f"127.0.0.1:{ports['admin']}", "--token-file", "/srv/secrets/admin-token"]
        assert inside("supervisor", "restart", "orders", *admin)
    (pod / "apps/orders.py").write_text("raise RuntimeError")
    with container(pod) as (_, inside):
        eventually(lambda: "last start failed" in (inside("supervisor", "status") or ""))
        assert passes(inside, "livenessProbe") and passes(inside, "readinessProbe")
        assert not passes(inside, "startupProbe")

    settings = tomllib.loads(kinds["ConfigMap"]["data"]["apps.toml"])
    needed = settings["server"]["shutdown_delay"] + settings["defaults"]["drain_timeout"]
    assert needed + 5 <= template["spec"]["terminationGracePeriodSeconds"]
