"""The ``trio-durable`` command, which turns every mistake into one line on stderr."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click
from click.exceptions import NoArgsIsHelpError

from .._errors import DurableError
from .._operator.text import printable
from .._processes.loading import LoadError
from . import acting, admin, check, reading, serving


class _Group(click.Group):
    """A command reports a mistake by raising a `click.ClickException`, or as the engine does."""

    def make_context(self, *args: Any, **kwargs: Any) -> click.Context:
        """Parse the group's own options."""
        with _one_line():
            return super().make_context(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        """Parse and run a command."""
        with _one_line():
            return super().invoke(ctx)


@contextmanager
def _one_line() -> Iterator[None]:
    try:
        yield
    except NoArgsIsHelpError:
        raise
    except click.ClickException as error:
        message = error.format_message()
        if isinstance(error, click.UsageError) and error.ctx is not None:
            message = f"{message.rstrip('.')} (see {error.ctx.command_path} --help)"
        failure = click.ClickException(printable(message))
        failure.exit_code = error.exit_code  # type: ignore[misc]
        raise failure from None
    except LoadError as error:
        # It may hold the traceback of the user's own module.
        raise click.ClickException("\n".join(map(printable, str(error).split("\n")))) from None
    except (DurableError, ValueError) as error:
        raise click.ClickException(printable(str(error))) from None


@click.group(
    cls=_Group,
    context_settings={"help_option_names": ["-h", "--help"]},
    commands=[
        serving.worker,
        serving.ui,
        *acting.COMMANDS,
        *reading.COMMANDS,
        *admin.COMMANDS,
        check.check,
    ],
)
@click.version_option(package_name="trio-durable")
@click.option("--store", metavar="PATH_OR_URL", help="As after the command.")
def main(store: str | None) -> None:
    """Run, inspect and steer durable executions."""
