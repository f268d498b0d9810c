"""``python -m trio_durable``, the same as ``trio-durable``."""

from ._cli import main

if __name__ == "__main__":
    main(prog_name="trio-durable")
