"""The read-only door through which the command line, page, client and telemetry look."""
