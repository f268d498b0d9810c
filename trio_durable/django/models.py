"""The two tables, which are those of `trio_durable.sql`. Their layout is in docs/sql.md."""

from django.db import models


class OutboxRow(models.Model):
    """A ``start``, ``send`` or ``resolve`` that waits for a worker, or that has failed."""

    id = models.BigAutoField(primary_key=True)
    key = models.TextField()
    kind = models.TextField()
    execution_id = models.TextField()
    payload = models.BinaryField()
    created_at = models.DateTimeField(auto_now_add=True)
    failed_at = models.DateTimeField(null=True)
    failures = models.IntegerField(default=0)
    error = models.TextField(null=True)

    class Meta:  # noqa: D106
        db_table = "durable_outbox"
        default_permissions = ()
        indexes = (models.Index(fields=["failed_at", "id"], name="durable_outbox_waiting"),)


class ReceiptRow(models.Model):
    """The proof that a transaction step has committed, with its result."""

    pk = models.CompositePrimaryKey("call", "step")
    call = models.TextField()
    step = models.TextField()
    store = models.TextField()
    execution_id = models.TextField()
    run = models.TextField()
    result = models.BinaryField(null=True)
    check_at = models.DateTimeField()

    class Meta:  # noqa: D106
        db_table = "durable_receipts"
        default_permissions = ()
        indexes = (models.Index(fields=["store", "check_at"], name="durable_receipts_to_check"),)
