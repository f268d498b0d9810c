"""The ``trio-durable`` command. Each of these modules adds its commands to the group."""

from . import acting, admin, check, reading, serving
from .common import main

__all__ = ["acting", "admin", "check", "main", "reading", "serving"]
