"""Options that several commands share."""

import click


def _check_store(context: click.Context, parameter: click.Parameter, store: str | None) -> str:
    if store is None or not store.strip():
        raise click.UsageError("no store is named; give --store or set TRIO_DURABLE_STORE")
    return store


# Passes ``store: str``.
store_option = click.option(
    "--store",
    envvar="TRIO_DURABLE_STORE",
    show_envvar=True,
    metavar="PATH_OR_URL",
    callback=_check_store,
    help="An LMDB directory or a postgresql:// URL.",
)

# Passes ``as_json: bool``.
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
