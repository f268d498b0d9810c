"""What users hold: the engine, its handles and builders, and the decorator."""
