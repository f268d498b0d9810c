"""Priorities, pausing, channels, limiters, arenas and pools for any trio code."""
