"""Storage: one interface, and its LMDB and PostgreSQL forms."""
