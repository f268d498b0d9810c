"""Moved to `items`."""

from .items import Parameter, Request, decode_handlers, decode_request, encode_json  # MOVED

__all__ = ["Parameter", "Request", "decode_handlers", "decode_request", "encode_json"]
