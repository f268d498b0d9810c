"""Commands that copy or rewrite a whole store."""

from contextlib import closing

import click

from .._operator.text import printable
from .._records.execution import FORMAT
from .._stores import migrate as migration
from .._stores.lmdb import back_up
from .._stores.location import is_url, open_raw_store, open_store
from .._stores.rekey import rekey as rewrite
from .common import json_option, print_json, progress, store_option


@click.command()
@click.argument("destination")
@store_option
@json_option
def backup(store: str, destination: str, as_json: bool) -> None:
    """Copy an LMDB store, as of one commit, to a new directory. Workers may go on."""
    if is_url(store) or is_url(destination):
        raise click.ClickException("backup copies directories; for PostgreSQL use pg_dump")
    with progress() as bars:
        bars.add_task("Copying", total=None)
        back_up(store, destination)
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
        closing(open_raw_store(store, create=False)) as source,
        closing(open_raw_store(url, create=True)) as destination,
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


@click.command()
@store_option
@json_option
def rekey(store: str, as_json: bool) -> None:
    """Rewrite a store under the first key in TRIO_DURABLE_KEYS.

    Workers that have that key may go on. If it is interrupted, run it again.
    """
    with closing(open_store(store, create=False)) as opened, progress() as bars:
        bar = bars.add_task("Rewriting", total=None)
        rewritten = rewrite(opened, lambda seen: bars.update(bar, description=f"Read {seen:,}"))
    if as_json:
        print_json({"rewritten": rewritten})
    else:
        click.echo(
            f"Values rewritten: {rewritten:,}. Free pages, the write-ahead log and older backups "
            "may still hold the old bytes."
        )


@click.command()
@store_option
@json_option
def upgrade(store: str, as_json: bool) -> None:
    """Bring a store to this release's format, after which older releases can't use it.

    Stop the older release's workers first. An encrypted store needs TRIO_DURABLE_KEYS.
    """
    with progress() as bars:
        bars.add_task("Upgrading", total=None)
        open_store(store, create=False, upgrade=True).close()
    if as_json:
        print_json({"format": FORMAT})
    else:
        click.echo(f"The store is in format {FORMAT}, which is this release's.")


COMMANDS = [backup, migrate, rekey, upgrade]
