"""``manage.py durable_rekey``: what ``sql.Database.rekey`` does."""

from typing import Any

from django.core.management.base import BaseCommand, CommandError

from ...._errors import DurableError
from ..._project import project


class Command(BaseCommand):
    """Workers may go on, and it is safe to repeat."""

    help = "Rewrite the outbox and the receipts under the first encryption key."

    def handle(self, *args: Any, **given: Any) -> None:
        """Say how many rows changed."""
        try:
            self.stdout.write(f"{project().database.rekey()} rows rewritten")
        except (DurableError, ValueError) as error:
            raise CommandError(str(error)) from None
