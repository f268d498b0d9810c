"""``manage.py durable_worker``: ``trio-durable worker``, with the project's setting as defaults."""

from argparse import ArgumentParser
from typing import Any

import click
from django.core.management.base import BaseCommand, CommandError
from django.db import connections

from ...._cli.serving import worker
from ...._errors import DurableError
from ...._pool import run_worker
from ..._project import prepare, project

# The others must be the same in the processes that start work, so only the setting has them.
_FLAGS = [
    each
    for each in worker.params
    if isinstance(each, click.Option) and each.name not in ("store", "converter", "propagate")
]


class Command(BaseCommand):
    """Each flag overrides the option of the same name in ``TRIO_DURABLE``."""

    help = "Run durable executions until SIGTERM or Ctrl-C."

    def add_arguments(self, parser: ArgumentParser) -> None:
        """Take the flags of ``trio-durable worker``."""
        for flag in _FLAGS:
            action = "append" if flag.multiple else "store"
            parser.add_argument(
                *flag.opts, dest=flag.name, action=action, metavar=flag.metavar, help=flag.help
            )

    def handle(self, *args: Any, **given: Any) -> None:
        """Work until a signal."""
        connection: Any = connections[project().alias]
        if connection.vendor == "sqlite" and connection.is_in_memory_db():
            raise CommandError(
                f"DATABASES[{connection.alias!r}] is in memory, where a worker would see nothing "
                "of the project's; give it a file, or call run_pending() in a test"
            )
        connections.close_all()  # The system checks may have opened some.
        flags = {
            flag.name: _read(flag, given[flag.name])
            for flag in _FLAGS
            if flag.name and given[flag.name] is not None
        }
        try:
            run_worker(**project().settings | flags, prepare=f"{prepare.__module__}:prepare")
        except (DurableError, ValueError) as error:
            raise CommandError(str(error)) from None


def _read(flag: click.Option, text: object) -> Any:
    try:
        return flag.type_cast_value(click.Context(worker), text)
    except click.BadParameter as error:
        raise CommandError(f"{flag.opts[0]}: {error.message}") from None
