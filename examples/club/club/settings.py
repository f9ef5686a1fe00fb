from pathlib import Path

BASE_DIR = Path(__file__).parents[1]

SECRET_KEY = "only for this example"
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
ROOT_URLCONF = "club.urls"
INSTALLED_APPS = [f"django.contrib.{name}" for name in ("auth", "contenttypes", "sessions", "staticfiles")]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": BASE_DIR / "club.sqlite"}}
STATIC_URL = "/static/"
STATICFILES_DIRS = [BASE_DIR / "club/static"]
STATIC_ROOT = BASE_DIR / "staticfiles"
EMAIL_BACKEND = "django.core.mail.backends.console.EmailBackend"  # so mail appears in the mailer's log
CELERY_BROKER_URL = f"redis+socket://{BASE_DIR}/redis.sock"
