import json
import os
import sys

# Whoever uses Django needs no SQLAlchemy.
sys.modules["sqlalchemy"] = None

SECRET_KEY = "for tests"
INSTALLED_APPS = ["trio_durable.django", "bank"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
globals().update(json.loads(os.environ["SETTINGS"]))
