"""The setting ``TRIO_DURABLE``, checked, and what a process makes of it."""

import atexit
import contextlib
import functools
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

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
from .._appdb.database import AppDatabase, DatabaseKind, OutboxRows
from .._appdb.keys import rekey
from .._appdb.receipts import TransactionAttempt
from .._client import Client, connect
from .._errors import DurableError
from .._functions.function import Definition
from .._pool import REFERENCES, check_setting, check_settings
from .._processes.loading import load, split_reference
from .._steps.attempt import Info
from .._steps.steps import Hook
from .._worker.options import Options
from ._connections import OrmConnector, OrmTransaction, StepConnections

DJANGO = DatabaseKind(
    "ProjectDatabase, which manage.py durable_worker and run_pending() supply", (), {}
)

_EXAMPLE = 'TRIO_DURABLE = {"store": BASE_DIR / "state", "functions": "shop.workflows:functions"}'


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
    for key, value in options.items():
        with _naming(key):
            options[key] = check_setting(key, value)
    return options


class ProjectDatabase(AppDatabase):
    """The database to which the project's routers send the two tables."""

    # In a test, the steps and the outbox share its connection and its transaction.
    in_test = False

    def __init__(self, project: "Project") -> None:
        self._alias = project.alias
        rows = OutboxRows(project.settings["keys"], **project.load("converter", "propagate"))
        is_sqlite = connections[self._alias].vendor == "sqlite"  # Each step holds its write lock.
        super().__init__(DJANGO, rows, 1 if is_sqlite else sys.maxsize)

    def add(self, make_row: Callable[[OutboxRows], dict[str, Any]]) -> None:
        """Add a row of the outbox to the current transaction."""
        columns = make_row(self._rows)
        if self._rows.may_lack_keys():
            self._rows.refuse_if_engines_have_keys(OrmTransaction(connections[self._alias]))
        model("OutboxRow").objects.using(self._alias).create(**columns)

    def rekey(self) -> int:
        """Rewrite both tables under the first key, and say how many rows that changed."""
        return rekey(OrmConnector(self._alias), self._rows.keys)

    def _relay_connector(self) -> AppConnector:
        return OrmConnector(self._alias, is_own=not self.in_test)

    def _attempt(self, step: Definition, info: Info, code: Any) -> Any:
        if connections[self._alias].in_atomic_block and not self.in_test:
            raise RuntimeError(
                f"step {step.name!r} must commit by itself, but an around_step hook has opened an "
                "atomic block; take that out"
            )
        connector, keys = OrmConnector(self._alias), self._rows.given_keys
        return TransactionAttempt(info, step, connector, keys, code).run(self._admission)


def model(name: str) -> Any:
    """One of the app's models, which can't be imported before Django is set up."""
    return apps.get_model("trio_durable", name)


class Project:
    """The setting, checked. What it refers to is imported when it is first needed."""

    def __init__(self, given: object) -> None:
        self.settings = check_settings(**_checked(given))
        self.alias: str = router.db_for_write(model("OutboxRow"))
        _check_database(connections[self.alias])
        self._loaded: dict[str, Any] = {}
        self._will_close = False
        self._forget_client()
        os.register_at_fork(after_in_child=self._forget_client)

    def _forget_client(self) -> None:
        self._client: Client | None = None
        self._opened = contextlib.ExitStack()
        self._lock = threading.Lock()

    def load(self, *keys: str) -> dict[str, Any]:
        """What these options refer to."""
        for key in keys:
            if key not in self._loaded:
                with _naming(key):
                    self._loaded[key] = self.settings.load(key)
        return {key: self._loaded[key] for key in keys}

    def find_modules(self) -> None:
        """Refuse a reference to a module that doesn't exist, without running any that does."""
        for key in REFERENCES:
            given = self.settings[key] or []
            for reference in [given] if isinstance(given, str) else given:
                module = split_reference(reference)[0]
                with contextlib.suppress(ModuleNotFoundError):
                    if module in sys.modules or importlib.util.find_spec(module) is not None:
                        continue
                with _naming(key):
                    load(reference, key)

    def load_references(self) -> None:
        """Refuse a reference to what isn't there, or is of the wrong kind."""
        loaded = self.load(*REFERENCES)
        with _naming("functions"):
            Options(loaded["functions"], converter=loaded["converter"])

    @functools.cached_property
    def database(self) -> ProjectDatabase:
        """What writes the outbox and, in a worker, carries it out."""
        return ProjectDatabase(self)

    def client(self) -> Client:
        """This process's client of the store, which is opened on first use."""
        with self._lock:
            if self._client is None:
                loaded = self.load("functions", "converter", "propagate")
                opening = connect(self.settings["store"], keys=self.settings["keys"], **loaded)
                self._client = self._opened.enter_context(opening)
            # Only now that the store's own handlers are registered, as the latest runs first.
            if not self._will_close:
                self._will_close = True
                os.register_at_fork(before=self._close_client)
                atexit.register(self._close_client)
            return self._client

    def _close_client(self) -> None:
        """A child can't use an LMDB store that its parent had open, as under ``--preload``."""
        # A server forks on its main thread. Another thread's fork must disturb nobody's call.
        if threading.current_thread() is threading.main_thread():
            with self._lock:
                self._client = None
                self._opened.close()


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
