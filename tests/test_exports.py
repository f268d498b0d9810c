import importlib
import inspect
import subprocess
import sys

import pytest

OPTIONAL = [
    "psycopg",
    "starlette",
    "jinja2",
    "hypercorn",
    "opentelemetry",
    "httpx",
    "click",
    "rich",
    "sqlalchemy",
    "cryptography",
    "pydantic",
    "numpy",
    "django",
    "prometheus_client",
    "pydantic_ai",
]


def test_importing_loads_nothing_optional():
    code = "import sys, trio_durable, trio_durable.testing; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [name for name in OPTIONAL if name in loaded] == []


def test_windows_gets_one_message_that_points_to_wsl():
    code = "import sys; sys.platform = 'win32'; sys.modules['fcntl'] = None; import trio_durable"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "Run it in WSL" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "package",
    ["", ".testing", ".scheduling", ".web", ".otel", ".aio", ".sql", ".django", ".pydantic_ai"],
)
def test_public_names_are_listed_and_documented(package):
    module = importlib.import_module(f"trio_durable{package}")
    public = {
        name: value
        for name, value in vars(module).items()
        if not name.startswith("_") and not inspect.ismodule(value)
    }
    if not hasattr(module, "__path__"):  # A single module also shows what it imports.
        public = {
            name: value
            for name, value in public.items()
            if name in module.__all__ or (callable(value) and value.__module__ == module.__name__)
        }
    assert public.keys() == set(module.__all__)
    assert [name for name, value in public.items() if not value.__doc__] == []
