"""A small shop on Django, which charges each order once, whatever is killed and when.

python manage.py migrate
python manage.py runserver         # or: gunicorn shop.wsgi
python manage.py durable_worker    # in another terminal; kill -9 it whenever you like
curl -d email=ann@example.com -d cents=2500 localhost:8000/orders
curl localhost:8000/orders/1

Its tests run with `pytest`, and need pytest-django.
"""

import os
import sys

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
    execute_from_command_line(sys.argv)
