"""The engine, for applications that run asyncio."""

from ._engine import open_engine

__all__ = ["open_engine"]
