"""The ``trio-durable`` command."""

import click

from . import bulk, check, reading, schedules, serving, show, steering, stores, talking
from .group import Group


@click.group(
    cls=Group,
    context_settings={"help_option_names": ["-h", "--help"]},
    commands=[
        *serving.COMMANDS,
        *steering.COMMANDS,
        *talking.COMMANDS,
        *bulk.COMMANDS,
        *reading.COMMANDS,
        *schedules.COMMANDS,
        *stores.COMMANDS,
        show.show,
        check.check,
    ],
)
@click.version_option(package_name="trio-durable")
@click.option("--store", metavar="PATH_OR_URL", help="As after the command.")
def main(store: str | None) -> None:
    """Run, inspect and steer durable executions."""
