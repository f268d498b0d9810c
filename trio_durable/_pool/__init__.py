"""Engines in child processes, and finding their code by name."""
