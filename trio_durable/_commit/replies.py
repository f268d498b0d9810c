"""Forwards to `batcher`."""

# MOVED
from .batcher import Reply

__all__ = ["Reply"]
