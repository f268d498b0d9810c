"""The app, which refuses a bad setting as Django starts."""

from typing import Any

from django.apps import AppConfig
from django.core import checks
from django.core.exceptions import ImproperlyConfigured

from ._project import database_names, project


class DurableConfig(AppConfig):
    """What ``"trio_durable.django"`` in ``INSTALLED_APPS`` stands for."""

    name = "trio_durable.django"
    label = "trio_durable"
    verbose_name = "Durable executions"

    def ready(self) -> None:
        """Check all that needs none of the project's modules, which may be half imported now."""
        project().find_modules()
        self.databases = database_names()
        checks.register(_check_references)


def _check_references(**_: Any) -> list[checks.Error]:
    try:
        project().load_references()
    except ImproperlyConfigured as error:
        return [checks.Error(str(error), id="trio_durable.E001")]
    return []
