"""Releases of a real Django project on PostgreSQL, with migrations and hashed static files."""

import os
import re
import shutil
import signal
import sys

import pytest

from benchmarks.corpus.dependencies import postgres
from harness import eventually
from programs import sh
from releases import Releases, begun, commit, deploys, failed, traffic

SETTINGS = """
import os
ALLOWED_HOSTS, DEBUG, STATIC_URL, STATIC_ROOT = ["*"], False, "/static/", BASE_DIR / "staticfiles"
INSTALLED_APPS.append("orders")
STORAGES = {"staticfiles": {"BACKEND": "django.contrib.staticfiles.storage.ManifestStaticFilesStorage"}}
DATABASES["default"] = {
    "ENGINE": "django.db.backends.postgresql", "NAME": "postgres", "USER": "postgres",
    "HOST": "127.0.0.1", "PORT": os.environ["DATABASE_PORT"], "CONN_MAX_AGE": 60,
}
"""
MODELS = """
from django.db import models
class Order(models.Model):
    item = models.TextField()
"""
URLS = """
from django.http import HttpResponse
from django.templatetags.static import static
from django.urls import path
from orders.models import Order
def order(request, number):
    return HttpResponse(len(Order.objects.filter({field}=number)))
urlpatterns = [
    path("", lambda request: HttpResponse(f"{version} {{static('shop.css')}}")),
    path("orders/<int:number>", order),
]
"""
FAILING_MIGRATION = """
from django.db import migrations
class Migration(migrations.Migration):
    dependencies = [("orders", "0002_order_note")]
    operations = [migrations.RunSQL("alter table nowhere add column nothing int")]
"""
SHOP = """
[apps.shop]
app = "shop.wsgi:application"
env.DATABASE_PORT = "{port}"
static = {{ "/static" = "staticfiles" }}
before_deploy = [["python", "manage.py", "migrate"], ["python", "manage.py", "collectstatic", "--noinput"]]
"""


@pytest.fixture
def database():
    with postgres() as database:
        yield database


@pytest.mark.timeout(400)
def test_migrations_a_canary_and_a_rollback(serve, database, tmp_path):
    releases, draft, commits = Releases(tmp_path), tmp_path / "draft", {}
    (draft / "orders/static").mkdir(parents=True)
    sh(sys.executable, "-m", "django", "startproject", "shop", draft)
    with open(draft / "shop/settings.py", "a") as settings:
        settings.write(SETTINGS)

    def set_models(source):
        (draft / "orders/models.py").write_text(source)
        env = os.environ | {"DATABASE_PORT": str(database.port)}
        sh(sys.executable, "-B", "manage.py", "makemigrations", "orders", cwd=draft, env=env)

    def release(version, field="id"):
        (draft / "shop/urls.py").write_text(URLS.format(version=version, field=field))
        (draft / "orders/static/shop.css").write_text(f"/* {version} */")
        commits[version] = commit(draft)
        return releases.link(shutil.copytree(draft, tmp_path / version))

    def is_whole(page):
        version, address = page.split()
        return s.http.get("/shop" + address.removeprefix("/shop")).text == f"/* {version} */"

    def serving():
        page = s.http.get("/shop/").text
        assert is_whole(page)
        return page.split()[0]

    (draft / "orders/__init__.py").touch()
    set_models(MODELS)
    release("v1")
    s = serve(SHOP.format(port=database.port), directory=releases.current)
    with traffic(s) as answers:
        # A release that needs a new column. The old one's files are served though the link has moved.
        set_models(MODELS + "    note = models.TextField(null=True)\n")
        release("v2")
        assert serving() == "v1"
        result = s.cli("restart", "shop")
        assert result.returncode == 0 and "Applying orders.0002_order_note... OK" in result.stdout
        assert serving() == "v2"

        (release("v3") / "orders/migrations/0003_bad.py").write_text(FAILING_MIGRATION)
        result = s.cli("restart", "shop")
        assert result.returncode == 1 and "`python manage.py migrate` exited with code 1" in result.stderr
        assert '"nowhere" does not exist' in result.stderr and serving() == "v2"
    assert not failed(answers)

    release("v4", field="no_such_field")
    with traffic(s) as answers:
        result = s.cli("restart", "shop", "--canary", 10)
    assert result.returncode == 1 and re.search(
        r"GET /orders/\{number}: \d+ of \d+ calls failed", result.stderr
    )
    assert len(failed(answers)) <= 10 and serving() == "v2"

    release("v5")
    with traffic(s) as answers:
        with begun(s, "restart", "shop", "--canary", 25, "--for", "6s") as command:
            assert is_whole(eventually(lambda: next((one.text for one in answers if "v5" in one.text), None)))
            assert is_whole(next(one.text for one in answers if "v2" in one.text))
            assert "canary passed" in command.communicate()[0] and command.returncode == 0
        assert serving() == "v5"
        assert s.cli("rollback", "shop").returncode == 0 and serving() == "v2"
        s.upgrade()
    assert not failed(answers)
    os.kill(pid := s.app("shop")["pid"], signal.SIGKILL)
    s.replaced("shop", pid)
    assert serving() == "v2"
    assert [(event["result"], event["commit"]) for event in deploys(s)] == [
        ("succeeded", commits["v2"]),
        ("failed", commits["v3"]),
        ("turned down", commits["v4"]),
        ("succeeded", commits["v5"]),
        ("succeeded", commits["v2"]),
    ]
