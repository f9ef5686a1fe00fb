"""Deploy releases behind a `current` link, as a team would, and call them meanwhile."""

import contextlib
import itertools
import subprocess
import threading
from typing import NamedTuple

import httpx

from harness import APPS, SUPERVISOR, background, eventually, http_client
from programs import sh


class Answer(NamedTuple):
    client: int
    status: int  # 0 if there was none
    text: str


class Releases:
    def __init__(self, folder):
        self.folder = folder
        self.current = folder / "current"

    def write(self, version, fault="", folder=None):
        folder = folder or self.folder / version
        folder.mkdir(exist_ok=True)
        source = (APPS / "released.py").read_text()
        (folder / "released.py").write_text(source.replace('= "", ""', f"= {version!r}, {fault!r}"))
        (folder / "VERSION").write_text(version)
        return folder

    def link(self, folder):
        (draft := self.folder / "next").symlink_to(folder)
        draft.replace(self.current)
        return folder

    def add(self, version, fault=""):
        return self.link(self.write(version, fault))


def commit(folder):
    """Make the folder a git repository, and return the commit of all that it holds."""
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost")
    for step in (("init", "-q"), ("add", "-A"), ("commit", "-qm", "Release")):
        sh(*git, *step)
    return sh(*git, "rev-parse", "HEAD").strip()


@contextlib.contextmanager
def begun(s, *arguments):
    """A command that runs through the block. Its two outputs are joined."""
    command = [SUPERVISOR, *map(str, arguments), "--apps", s.file]
    with subprocess.Popen(
        command, env=s.env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def traffic(s, paths=("/shop/", "/shop/orders/1"), clients=41, timeout=30):
    """50 calls a second, however slow the answers, from `clients` forwarded addresses. Yields the Answers."""
    answers, stop, calls = [], threading.Event(), []

    def call(number):
        client = number % clients if clients else 0
        headers = {"x-forwarded-for": f"192.0.2.{client}"} if clients else {}
        try:
            reply = http.get(paths[number % len(paths)], headers=headers, timeout=timeout)
            answers.append(Answer(client, reply.status_code, reply.text))
        except httpx.HTTPError as error:
            answers.append(Answer(client, 0, repr(error)))

    def keep_calling():
        for number in itertools.takewhile(lambda _: not stop.wait(0.02), range(10_000)):
            calls.append(background(call, number))

    with http_client(s.listeners["http"]) as http:
        loop = background(keep_calling)
        try:
            eventually(lambda: answers)
            yield answers
        finally:
            stop.set()
            loop.result()
            for one in calls:
                one.result()


def failed(answers):
    return [answer for answer in answers if answer.status != 200]


def deploys(s, app="shop"):
    """The app's deploys and rollbacks, oldest first."""
    return [event for event in s.json("history", app) if event["kind"] in ("deploy", "rollback")]
