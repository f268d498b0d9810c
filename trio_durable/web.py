"""The web page, as an ASGI application. It needs ``trio-durable[web]``."""

from ._web.app import create_app

__all__ = ["create_app"]
