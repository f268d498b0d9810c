"""python -m tests.benchmarks [NAME [ARGUMENT...]]. Only ratios within one run mean anything."""

import importlib.metadata
import os
import platform
import subprocess
import sys

NAMES = [
    "headline",
    "features",
    "values",
    "checks",
    "agents",
    "postgres",
    "scaling",
    "crowds",
    "longevity",
    "listing",
    "processes",
    "scheduling",
    "process_scheduler",
]
PACKAGES = ["trio", "lmdb", "psycopg", "dbos", "temporalio"]

names, arguments = sys.argv[1:2] or NAMES, sys.argv[2:]
if names[0] not in NAMES:
    sys.exit(f"there is no benchmark {names[0]!r}; choose from {', '.join(NAMES)}")
installed = {each.name: each.version for each in importlib.metadata.distributions()}
versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
print(f"Python {platform.python_version()}, {os.cpu_count()} cores, {versions}")
for name in names:
    print(flush=True)
    # A process each, so that none reuses memory that another has freed.
    code = f"from {__package__}.{name} import main; main(*{arguments!r})"
    subprocess.run([sys.executable, "-uc", code], check=True)
