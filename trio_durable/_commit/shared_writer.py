"""Forwards to `writer`."""

# MOVED
from .writer import open_writer

__all__ = ["open_writer"]
