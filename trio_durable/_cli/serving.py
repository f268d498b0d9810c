"""``worker``: run executions until told to stop."""

from typing import Any

import click

from .._pool.supervisor import run_worker
from .common import Seconds, store_option


@click.command(context_settings={"show_default": True})
@click.argument("functions", metavar="MODULE:FUNCTIONS")
@click.option("--processes", type=click.IntRange(min=1), help="Supervise so many child processes.")
@click.option("--target", "targets", multiple=True, default=["default"], help="May be repeated.")
@click.option("--dependencies", metavar="MODULE:NAME", help="A list, or a function that gives one.")
@click.option("--converter", metavar="MODULE:NAME", help="One, or a function that gives one.")
@click.option("--concurrency", type=click.IntRange(min=1), default=1000, help="For each process.")
@click.option("--linger", type=Seconds(), default="5s", help="Before an idle execution suspends.")
@click.option("--grace", type=Seconds(), default="5s", help="For running steps, when it stops.")
@click.option("--retention", type=Seconds(), help="Purge executions this long after they end.")
@click.option("--threads", type=click.IntRange(min=1), help="For def steps, in each process.")
@click.option(
    "--loop",
    type=click.Choice(["trio", "asyncio"], case_sensitive=False),
    default="trio",
    help="For dependencies, and async steps that name none.",
)
@click.option(
    "--propagate",
    metavar="MODULE:NAME",
    multiple=True,
    help="A context variable that starts carry, or a list of them. May be repeated.",
)
@click.option(
    "--around-step",
    metavar="MODULE:NAME",
    multiple=True,
    help="A hook that wraps every step, or a list of them. May be repeated.",
)
@click.option(
    "--health-port",
    type=click.IntRange(0, 65535),
    help="Serve /livez, /readyz and /metrics on this port.",
)
@click.option("--health-host", default="127.0.0.1", help="The address of that port.")
@store_option
def worker(store: str, functions: str, **options: Any) -> None:
    """Run executions until SIGTERM or Ctrl-C. It makes the store if there is none."""
    run_worker(store, functions, **options)
