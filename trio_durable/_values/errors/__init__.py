"""Exceptions as data: stored in bounded space, and rebuilt without running their code."""
