"""python -m tests.benchmarks [SECTION...]. Only ratios within one run mean anything."""

import importlib.metadata
import os
import platform
import subprocess
import sys

SECTIONS = [
    "peers",
    "scaling",
    "longevity",
    "processes",
    "scheduling",
    "calls",
    "values",
    "listing",
    "crowds",
    "requests",
    "on_asyncio",
    "process_scheduler",
]
PACKAGES = ["trio", "lmdb", "psycopg", "dbos", "restate-sdk"]

if unknown := set(sys.argv[1:]) - set(SECTIONS):
    sys.exit(f"there is no section {unknown.pop()!r}; choose from {', '.join(SECTIONS)}")
installed = {
    each.name.replace("_", "-"): each.version for each in importlib.metadata.distributions()
}
versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
print(f"Python {platform.python_version()}, {os.cpu_count()} cores, {versions}")
for section in sys.argv[1:] or SECTIONS:
    print(flush=True)
    # A process each, so that none reuses memory that another has freed.
    code = f"from {__package__}.{section} import main; main()"
    subprocess.run([sys.executable, "-uc", code], check=True)
