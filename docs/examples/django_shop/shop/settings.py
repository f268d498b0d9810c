import os
import secrets
from pathlib import Path

BASE_DIR = Path(__file__).parent.parent

SECRET_KEY = secrets.token_hex()  # The shop signs nothing.
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
INSTALLED_APPS = ["trio_durable.django", "shop"]
ROOT_URLCONF = "shop.views"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
EMAIL_BACKEND = "django.core.mail.backends.console.EmailBackend"

DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": BASE_DIR / "shop.db",
        # Several processes write, so a transaction should wait for the lock as it begins.
        "OPTIONS": {"transaction_mode": "IMMEDIATE", "init_command": "PRAGMA journal_mode=WAL"},
    }
}
if name := os.environ.get("SHOP_POSTGRES_DATABASE"):  # PGHOST, PGUSER and the like say where.
    DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": name}}

TRIO_DURABLE = {"store": BASE_DIR / "state", "functions": "shop.workflows:functions"}
