"""Write the source of ordinary apps, of several kinds and sizes. Each serves `GET /pid` and `GET /r0/1`."""

from collections.abc import Callable
from pathlib import Path

_TABLES = """
from datetime import datetime
from sqlalchemy import String, create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column
from sqlalchemy.pool import NullPool

engine = create_engine("sqlite:///data.db", poolclass=NullPool)
class Base(DeclarativeBase): pass
"""
_TABLE = """
class Table{n}(Base):
    __tablename__ = "table{n}"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(String(80), index=True)
    price{n}: Mapped[float]
    created: Mapped[datetime | None]
"""
_FASTAPI = """
import os
from datetime import datetime
from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, Field
{imports}
app = FastAPI()

@app.get("/pid")
async def pid() -> int:
    return os.getpid()

@app.get("/crash")
async def crash() -> None:
    os._exit(1)
"""
_FASTAPI_RESOURCE = """
class Model{n}(BaseModel):
    id: int
    name: str = Field("", max_length=80)
    price{n}: float = 0
    tags: list[str] = []
    created: datetime | None = None

@app.get("/r{n}/{{id}}")
def read{n}(id: int, verbose: bool = False) -> Model{n}:
    {work}
    return Model{n}(id=id)

@app.post("/r{n}", status_code=201)
async def create{n}(item: Model{n}) -> Model{n}:
    return item

@app.delete("/r{n}/{{id}}")
async def delete{n}(id: int) -> None:
    raise HTTPException(404)
"""
_FLASK = """
import os
import requests
import tables
from flask import Flask, abort, request

app = Flask(__name__)
app.get("/pid")(lambda: str(os.getpid()))
"""
_FLASK_RESOURCE = """
@app.get("/r{n}/<int:id>")
def read{n}(id):
    {work}
    return {{"id": id}}

@app.post("/r{n}")
def create{n}():
    return request.get_json(), 201

@app.delete("/r{n}/<int:id>")
def delete{n}(id):
    abort(404)
"""
_DJANGO = """
import os
from django.core.wsgi import get_wsgi_application

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "settings")
app = get_wsgi_application()
"""
_DJANGO_SETTINGS = """
SECRET_KEY, ROOT_URLCONF, ALLOWED_HOSTS = "benchmark", "urls", ["*"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "data.db"}}
INSTALLED_APPS = [
    "django.contrib.admin", "django.contrib.auth", "django.contrib.contenttypes",
    "django.contrib.sessions", "django.contrib.messages", "shop",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
"""
_DJANGO_MODEL = """
class Model{n}(models.Model):
    name = models.CharField(max_length=80, db_index=True)
    price{n} = models.FloatField()
    created = models.DateTimeField(null=True)
"""
_DJANGO_URLS = """
import os
from django.contrib import admin
from django.http import JsonResponse
from django.urls import path
from shop import models

urlpatterns = [path("pid", lambda request: JsonResponse(os.getpid(), safe=False))]
"""
_DJANGO_RESOURCE = """
def read{n}(request, id):
    return JsonResponse({{"id": id, "query": str(models.Model{n}.objects.filter(id=id).query)}})

admin.site.register(models.Model{n})
urlpatterns.append(path("r{n}/<int:id>", read{n}))
"""
_QUERY = "with tables.Session(tables.engine) as db: db.get(tables.Table{n}, id)"


def _repeat(text: str, size: int, work: str = "") -> str:
    return "".join(text.format(n=n, work=work.format(n=n)) for n in range(size))


def _tables(size: int) -> str:
    return _TABLES + _repeat(_TABLE, size) + "Table0.__table__.create(engine, checkfirst=True)\n"


def _fastapi(imports: str, work: str, size: int) -> str:
    return _FASTAPI.format(imports=imports) + _repeat(_FASTAPI_RESOURCE, size, work)


# Each takes the number of resources. One has a model or a table, and three routes or an admin page.
KINDS: dict[str, Callable[[int], dict[str, str]]] = {
    "FastAPI with SQLAlchemy": lambda size: {
        "main.py": _fastapi("import tables", _QUERY, size),
        "tables.py": _tables(size),
    },
    "Flask with SQLAlchemy": lambda size: {
        "main.py": _FLASK + _repeat(_FLASK_RESOURCE, size, _QUERY),
        "tables.py": _tables(size),
    },
    "Django with its admin": lambda size: {
        "main.py": _DJANGO,
        "settings.py": _DJANGO_SETTINGS,
        "urls.py": _DJANGO_URLS
        + _repeat(_DJANGO_RESOURCE, size)
        + 'urlpatterns.append(path("admin/", admin.site.urls))',
        "shop/__init__.py": "",
        "shop/models.py": "from django.db import models\n" + _repeat(_DJANGO_MODEL, size),
    },
    "FastAPI with httpx": lambda size: {"main.py": _fastapi("import httpx", "httpx.URL('/')", size)},
    "FastAPI with pandas": lambda size: {
        "main.py": _fastapi("import pandas", "pandas.Series(range(100)).describe()", size)
    },
}


def write(folder: Path, kind: str, size: int) -> None:
    for name, source in KINDS[kind](size).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source)
