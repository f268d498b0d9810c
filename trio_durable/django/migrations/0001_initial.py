"""Make the outbox and the receipts."""

from django.db import migrations, models


class Migration(migrations.Migration):  # noqa: D101
    initial = True

    operations = (
        migrations.CreateModel(
            name="OutboxRow",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("key", models.TextField()),
                ("kind", models.TextField()),
                ("execution_id", models.TextField()),
                ("payload", models.BinaryField()),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("failed_at", models.DateTimeField(null=True)),
                ("failures", models.IntegerField(default=0)),
                ("error", models.TextField(null=True)),
            ],
            options={
                "db_table": "durable_outbox",
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["failed_at", "id"], name="durable_outbox_waiting")
                ],
            },
        ),
        migrations.CreateModel(
            name="ReceiptRow",
            fields=[
                ("pk", models.CompositePrimaryKey("call", "step", serialize=False)),
                ("call", models.TextField()),
                ("step", models.TextField()),
                ("store", models.TextField()),
                ("execution_id", models.TextField()),
                ("run", models.TextField()),
                ("result", models.BinaryField(null=True)),
                ("check_at", models.DateTimeField()),
            ],
            options={
                "db_table": "durable_receipts",
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["store", "check_at"], name="durable_receipts_to_check")
                ],
            },
        ),
    )
