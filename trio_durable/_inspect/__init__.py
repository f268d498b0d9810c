"""The door through which the command line, page, client and telemetry look at a store."""
