"""The setting ``TRIO_DURABLE``, checked, and what a process makes of it."""

import atexit
import contextlib
import functools
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import cattrs
import django
from django.apps import apps
from django.conf import settings
from django.core import mail
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.db import connections, router
from django.db.backends.base.base import BaseDatabaseWrapper
from django.dispatch import receiver

from .._appdb.connector import AppConnector
from .._appdb.database import AppDatabase
from .._checks import check_count, shown
from .._client import Client, connect
from .._errors import DurableError
from .._functions.function import AnyFunction
from .._pool.serving import check_settings, load_functions, load_hooks, load_variables
from .._processes.loading import load, load_converter, split_reference
from .._steps.steps import Hook
from .._worker.options import Options
from ._connections import OrmConnector, OrmTransaction, StepConnections

_EXAMPLE = 'TRIO_DURABLE = {"store": BASE_DIR / "state", "functions": "shop.workflows:functions"}'


def _check_port(port: object) -> None:
    if type(port) is not int or not 0 <= port < 2**16:
        raise ValueError(f"a port is a number up to 65535, got {shown(port)}")


def _check_host(host: object) -> None:
    if not isinstance(host, str):
        raise TypeError(f"a host is a name or an address, got {shown(host)}")


# The worker's options that are for its first process alone.
_OF_THE_COMMAND: dict[str, Callable[[Any], object]] = {
    "processes": functools.partial(check_count, what="processes"),
    "health_port": _check_port,
    "health_host": _check_host,
}


@contextlib.contextmanager
def _naming(key: object) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, DurableError) as error:
        raise ImproperlyConfigured(f"TRIO_DURABLE[{key!r}]: {error}") from None


def _checked(given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise ImproperlyConfigured(f"trio_durable.django needs a setting such as {_EXAMPLE}")
    for key in "store", "functions":
        if not given.get(key):
            raise ImproperlyConfigured(f"TRIO_DURABLE[{key!r}] is missing; write {_EXAMPLE}")
    # Django's async ORM, and what else its projects use, is for asyncio.
    options = {"loop": "asyncio"} | {k: v for k, v in given.items() if v is not None}
    # One at a time, so that the error can name it.
    for key, value in options.items():
        with _naming(key):
            if key in _OF_THE_COMMAND:
                _OF_THE_COMMAND[key](value)
            elif key == "prepare":
                raise TypeError("a worker has no such option")
            else:
                check_settings(**{"store": "store", "functions": "module:name", key: value})
    return options


class ProjectDatabase(AppDatabase):
    """The database to which the project's routers send the two tables."""

    # Whether a step may find itself inside a transaction that it doesn't commit.
    in_test = False

    def __init__(self, project: "Project") -> None:
        self.alias = project.alias
        super().__init__(
            keys=project.worker.keys,
            converter=project.converter,
            propagate=project.propagate,
            # On SQLite each holds the write lock.
            steps_at_once=1 if connections[self.alias].vendor == "sqlite" else sys.maxsize,
        )

    def start(self, id: str, fn: object, args: Any, kwargs: Any) -> None:
        """Add a start to the current transaction."""
        self._add(self._start_row(id, fn, args, kwargs))

    def send(self, *arguments: Any) -> None:
        """Add a message to the current transaction."""
        self._add(self._send_row(*arguments))

    def resolve(self, *arguments: Any) -> None:
        """Add a promise's value to the current transaction."""
        self._add(self._resolve_row(*arguments))

    def _add(self, columns: dict[str, Any]) -> None:
        if self._may_lack_keys():
            self._refuse_if_engines_have_keys(OrmTransaction(connections[self.alias]))
        model("OutboxRow").objects.using(self.alias).create(**columns)

    def rekey(self) -> int:
        """Rewrite both tables under the first key, and say how many rows that changed."""
        return self._rekey(OrmConnector(connections[self.alias]))

    def _relay_connector(self) -> AppConnector:
        return OrmConnector(connections.create_connection(self.alias), is_own=True)


def model(name: str) -> Any:
    """One of the app's models, which can't be imported before Django is set up."""
    return apps.get_model("trio_durable", name)


class Project:
    """The setting, checked. What it refers to is imported when it is first needed."""

    _client: Client | None
    _opened: contextlib.ExitStack
    _lock: threading.Lock

    def __init__(self, given: object) -> None:
        self.options = _checked(given)
        """What `run_worker` takes."""
        self.worker = check_settings(
            **{key: value for key, value in self.options.items() if key not in _OF_THE_COMMAND}
        )
        self.alias: str = router.db_for_write(model("OutboxRow"))
        _check_database(connections[self.alias])
        self._will_close = False
        self._forget_client()
        os.register_at_fork(after_in_child=self._forget_client)

    def _references(self) -> Iterator[tuple[str, str]]:
        for key in "functions", "dependencies", "converter", "propagate", "around_step":
            given = getattr(self.worker, key) or []
            yield from ((key, each) for each in ([given] if isinstance(given, str) else given))

    def find_modules(self) -> None:
        """Refuse a reference to a module that doesn't exist, without running any that does."""
        for key, reference in self._references():
            module = split_reference(reference)[0]
            with contextlib.suppress(ModuleNotFoundError):
                if module in sys.modules or importlib.util.find_spec(module) is not None:
                    continue
            with _naming(key):
                load(reference, key)

    def load_references(self) -> None:
        """Refuse a reference to what isn't there, or is of the wrong kind."""
        _ = self.converter, self.propagate, self.around_step
        with _naming("functions"):
            Options(self.functions, converter=self.converter)
        if self.worker.dependencies is not None:
            with _naming("dependencies"):
                load(self.worker.dependencies, "dependencies")

    @functools.cached_property
    def functions(self) -> list[AnyFunction]:
        """Those that a worker runs."""
        with _naming("functions"):
            return load_functions(self.worker.functions)

    @functools.cached_property
    def converter(self) -> cattrs.Converter | None:
        """The project's own, if it has one."""
        with _naming("converter"):
            return None if self.worker.converter is None else load_converter(self.worker.converter)

    @functools.cached_property
    def propagate(self) -> list[ContextVar[Any]]:
        """The variables that starts carry."""
        with _naming("propagate"):
            return load_variables(self.worker.propagate)

    @functools.cached_property
    def around_step(self) -> list[Hook]:
        """The project's own hooks."""
        with _naming("around_step"):
            return load_hooks(self.worker.around_step)

    @functools.cached_property
    def database(self) -> ProjectDatabase:
        """What writes the outbox and, in a worker, carries it out."""
        return ProjectDatabase(self)

    def client(self) -> Client:
        """This process's client of the store, which is opened on first use."""
        with self._lock:
            if self._client is None:
                opening = connect(
                    self.worker.store,
                    self.functions,
                    converter=self.converter,
                    keys=self.worker.keys,
                    propagate=self.propagate,
                )
                self._client = self._opened.enter_context(opening)
                self._arrange_closing()
            return self._client

    def _arrange_closing(self) -> None:
        # Only now that the store's own handlers are registered, as the latest runs first.
        if not self._will_close:
            self._will_close = True
            os.register_at_fork(before=self._close_before_fork)
            atexit.register(self._close_client)

    def _close_before_fork(self) -> None:
        """A child can't use an LMDB store that its parent had open, as under ``--preload``."""
        # A server forks on its main thread. Another thread's fork must disturb nobody's call.
        if threading.current_thread() is threading.main_thread():
            self._close_client()

    def _close_client(self) -> None:
        with self._lock:
            self._client = None
            self._opened.close()

    def _forget_client(self) -> None:
        self._client = None
        self._opened = contextlib.ExitStack()
        self._lock = threading.Lock()


def _check_database(connection: BaseDatabaseWrapper) -> None:
    where = f"DATABASES[{connection.alias!r}]"
    if connection.vendor not in ("sqlite", "postgresql"):
        raise ImproperlyConfigured(
            f"trio_durable.django works on SQLite and PostgreSQL, and {where}['ENGINE'] is "
            f"{connection.settings_dict['ENGINE']}"
        )
    if not connection.settings_dict["AUTOCOMMIT"]:
        raise ImproperlyConfigured(
            f"{where}['AUTOCOMMIT'] is False, so Django would commit no step; take that out"
        )


@functools.cache
def project() -> Project:
    """The project of this process."""
    if not apps.is_installed("trio_durable.django"):
        raise ImproperlyConfigured('add "trio_durable.django" to INSTALLED_APPS, and migrate')
    return Project(getattr(settings, "TRIO_DURABLE", None))


@receiver(setting_changed)
def _on_override(setting: str, **_: object) -> None:
    if setting in ("TRIO_DURABLE", "DATABASE_ROUTERS"):
        project.cache_clear()


def is_under_test() -> bool:
    """Whether Django's test environment is set up, as by ``manage.py test`` or pytest-django."""
    project()
    # Keeping mail in memory isn't enough, since a staging server may do that too.
    was_replaced = apps.get_app_config("trio_durable").databases != database_names()  # type: ignore[attr-defined]
    return hasattr(mail, "outbox") and (was_replaced or "testserver" in settings.ALLOWED_HOSTS)


def database_names() -> list[object]:
    """A test run puts other databases in their place."""
    return [each["NAME"] for each in connections.settings.values()]


def prepare() -> tuple[list[object], list[Hook]]:
    """What each process of ``durable_worker`` calls first. It gives dependencies and hooks."""
    if not apps.ready:
        django.setup()
    return [project().database], [StepConnections().around_step]
