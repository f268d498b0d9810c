"""``nox`` runs lint, types, tests and docs. The other sessions are asked for with ``-s``."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["lint", "types", "tests", "docs"]
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml("pyproject.toml")
EVERYTHING = ".[postgres,web,otel,encryption,sql,django,prometheus,pydantic-ai,examples]"
PYTEST = ("pytest", "--numprocesses=auto", "--maxprocesses=4", "--ignore=tests/browser")
# The tests of what leans on the interpreter: annotations, coroutines, contexts and event loops.
VERSION_SENSITIVE = [
    "agents",
    "aio",
    "api",
    "asyncio_workflows",
    "core",
    "scheduling",
    "steps",
    "testing",
    "values",
    "workflows",
]


def group(*names: str) -> list[str]:
    """The requirements of dependency groups."""
    return nox.project.dependency_groups(PROJECT, *names)


def pythons() -> list[str]:
    """Python 3.11 and the newest that is installed, as far as they are there."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    found = {sys.version_info.minor: sys.executable}
    for minor in range(11, 20):
        name = f"python3.{minor}"
        for path in [shutil.which(name), *sorted(pyenv.glob(f"versions/*/bin/{name}"))]:
            # A pyenv shim is on the PATH whether or not it works.
            if path and subprocess.run([path, "-V"], capture_output=True).returncode == 0:
                found.setdefault(minor, str(path))
    return [found[minor] for minor in sorted({11, max(found)} & found.keys())]


PYTHONS = pythons()


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, and that imports point one way."""
    session.install(*group("lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports", "--no-cache")


@nox.session
def types(session: nox.Session) -> None:
    """Check the source with strict mypy."""
    session.install("-e", EVERYTHING, *group("types"))
    session.run("mypy")


@nox.session
@nox.parametrize("python", PYTHONS, ids=["oldest", "newest"][: len(PYTHONS)])
def tests(session: nox.Session) -> None:
    """Run the tests, and every snippet in the docs. Arguments after ``--`` go to pytest."""
    session.install("-e", EVERYTHING, *group("tests", "types"))
    if session.posargs or session.python == PYTHONS[0]:
        session.run(*PYTEST, *session.posargs)
    else:
        folders = [f"tests/{name}" for name in VERSION_SENSITIVE]
        session.run(*PYTEST, "-m", "not slow", "-k", "not postgres", *folders)


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into docs/_build, with warnings as errors."""
    session.install("-e", EVERYTHING, *group("docs"))
    session.run("sphinx-build", "-W", "--keep-going", "-q", "docs", "docs/_build")


@nox.session
def browser(session: nox.Session) -> None:
    """Drive the web page in the Chromium that is on the PATH."""
    session.install("-e", EVERYTHING, *group("tests", "browser"))
    session.run("pytest", "tests/browser", *session.posargs)


@nox.session(python=PYTHONS[0], venv_backend="uv", reuse_venv=False)
def lowest(session: nox.Session) -> None:
    """Run the tests on the lowest versions that the package declares."""
    session.install("--resolution=lowest-direct", "-e", EVERYTHING)
    session.install(*group("tests", "types"))
    session.run(*PYTEST, *session.posargs)


@nox.session
def postgres(session: nox.Session) -> None:
    """Run the stores' tests on conda-forge's newest PostgreSQL, or on the version after ``--``."""
    session.install("-e", EVERYTHING, *group("tests"))
    # Not under .nox: if we are root, the server runs as a user who may not enter that.
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        prefix, package = Path(directory, "server"), "=".join(["postgresql", *session.posargs])
        options = ["--quiet", "--yes", "--prefix", prefix, "--channel", "conda-forge"]
        session.run("micromamba", "create", *options, package, external=True)
        session.run(prefix / "bin/postgres", "--version", external=True)
        selection = ["-k", "postgres or pgbouncer or sql.gz"]
        folders = ["tests/stores", "tests/formats", "tests/storm"]
        env = {"TRIO_DURABLE_POSTGRES": str(prefix / "bin")}
        session.run(*PYTEST, *selection, *folders, env=env)


@nox.session
def soak(session: nox.Session) -> None:
    """Run the simulation over 10,000 seeds, then a storm of 1,000 real kills."""
    session.install("-e", EVERYTHING, *group("tests"))
    session.run("python", "-m", "tests.simulation", *(session.posargs or ["--seeds", "10000"]))
    if not session.posargs:
        session.run("python", "-m", "tests.storm", "--kills", "1000")


@nox.session
def fuzz(session: nox.Session) -> None:
    """Fuzz the decoding of values and of records, for a minute each."""
    session.install("-e", ".", *group("tests", "fuzz"))
    for target in ("values", "records"):
        session.run("python", "-m", f"tests.fuzz.{target}", "-max_total_time=60", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Run the benchmarks, beside the peers."""
    session.install("-e", EVERYTHING, *group("tests", "bench"))
    session.run("python", "-m", "tests.benchmarks", *session.posargs)
