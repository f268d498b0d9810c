"""Refusing a system that the library can't run on, before an import fails less clearly."""

import sys

if sys.platform == "win32":
    raise ImportError(
        "trio-durable doesn't run on Windows itself, as it needs POSIX file locks and signals. "
        "Run it in WSL, with the store on the Linux file system."
    )
