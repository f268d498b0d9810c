"""Commands that copy a whole store."""

from contextlib import closing
from pathlib import Path

import click

from .._operator.text import printable
from .._stores import migrate as migration
from .._stores.lmdb import LmdbStore
from .._stores.location import is_url, open_store
from .common import json_option, print_json, progress, store_option


@click.command()
@click.argument("destination")
@store_option
@json_option
def backup(store: str, destination: str, as_json: bool) -> None:
    """Copy an LMDB store, as of one commit, to a new directory. Workers may go on."""
    if is_url(store) or is_url(destination):
        raise click.ClickException("backup copies directories; for PostgreSQL use pg_dump")
    with closing(LmdbStore(store, create=False)) as source, progress() as bars:
        bars.add_task("Copying", total=None)
        source.backup(Path(destination))
    if as_json:
        print_json({"destination": destination})
    else:
        click.echo(printable(f"Copied to {destination}, which is a store too."))


@click.command()
@click.argument("url")
@store_option
@json_option
def migrate(store: str, url: str, as_json: bool) -> None:
    """Copy a stopped LMDB store into an empty PostgreSQL one."""
    if is_url(store) or not is_url(url):
        raise click.UsageError("give the LMDB directory as --store, and a postgresql:// URL")
    with (
        closing(open_store(store, create=False)) as source,
        closing(open_store(url, create=True)) as destination,
        progress() as bars,
    ):
        bar = bars.add_task("Copying", total=None)
        copied = migration.migrate(
            source, destination, lambda done, total: bars.update(bar, completed=done, total=total)
        )
    if as_json:
        print_json({"copied": copied})
    else:
        click.echo(f"Executions copied: {copied:,}. Start workers on the URL only, from now on.")


COMMANDS = [backup, migrate]
