"""The engine: it carries runs, writes for them and for its users, and reads back."""
