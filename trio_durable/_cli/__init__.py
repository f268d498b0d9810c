"""The ``trio-durable`` command."""

import click

from .group import Group


@click.group(cls=Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="trio-durable")
def main() -> None:
    """Run, inspect and steer durable executions."""
