"""Ordinary trio code that survives ``kill -9``."""
