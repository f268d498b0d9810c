"""A run's state, with no trio and no I/O: its journal, events, inbox and open calls."""
