"""The outbox and the receipts in the application's database, for `sql` and `django` alike.

It is plain SQL for SQLite and PostgreSQL, and imports neither library. Each of them supplies a
`connector.AppConnector`, and declares the two tables, whose layout is in docs/sql.md.
"""
