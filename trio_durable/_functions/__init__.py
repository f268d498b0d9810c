"""Durable functions, their retry policies, and the set that an engine knows."""
