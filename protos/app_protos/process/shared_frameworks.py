"""The frameworks that templates import by default, so that workers share their memory."""

# Each framework, with the further modules that a template imports along with it. None of these imports reads
# a setting, starts a thread or opens a connection.
FRAMEWORKS = {
    "pydantic": [],
    "starlette": ["starlette.applications", "starlette.middleware.cors", "anyio._backends._asyncio"],
    "fastapi": ["fastapi.security", "fastapi.middleware.cors", "pydantic.v1", "anyio._backends._asyncio"],
    "jinja2": [],
    "werkzeug": [],
    "flask": [],
    "django": [
        *("django.core.wsgi", "django.core.asgi", "django.core.management", "django.shortcuts"),
        *("django.db.models", "django.db.models.sql.compiler", "django.db.migrations"),
        *("django.contrib.admin", "django.views.generic", "django.template.defaulttags"),
        *(f"django.db.backends.base.{name}" for name in ("base", "features", "introspection", "schema")),
        *(f"django.middleware.{name}" for name in ("clickjacking", "common", "security")),
        *(f"django.contrib.auth.{name}" for name in ("hashers", "password_validation", "tokens")),
        *(f"django.contrib.sessions.{name}" for name in ("backends.base", "middleware", "serializers")),
        *(f"django.contrib.messages.{name}" for name in ("middleware", "storage.fallback")),
        *("sqlite3", "statistics"),
    ],
    "sqlalchemy": [
        *("sqlalchemy.orm", "sqlalchemy.ext.asyncio"),
        *("sqlalchemy.dialects.postgresql", "sqlalchemy.dialects.sqlite", "sqlite3"),
    ],
    "requests": [],
    "httpx": [],
    "boto3": [],
    "numpy": [],
    "pandas": [],
}

# What the worker itself imports when traces are on. It is shared only then.
TRACING = {
    "opentelemetry": [
        "opentelemetry.sdk.trace.export",
        "opentelemetry.exporter.otlp.proto.http.trace_exporter",
    ]
}

# These can't be imported twice in one process, so only the apps that use one get a template that has it.
NUMERIC = frozenset({"numpy", "pandas"})
# The numeric libraries' native code reads environment variables with these prefixes as it loads.
NUMERIC_VARIABLES = (
    "OMP_",
    "GOMP_",
    "KMP_",
    "MKL_",
    "OPENBLAS_",
    "GOTO_",
    "BLIS_",
    "NUMEXPR_",
    "NPY_",
    "NUMPY_",
    "ARROW_",
)

# A process exits with this code if its app needs to import a shared framework itself. The front then starts
# it again without sharing.
CANNOT_SHARE = 86
