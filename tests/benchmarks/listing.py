"""A page from a store of a million executions should cost at most twice one from a thousand.

Run ``python -m tests.benchmarks.listing [SIZE [POSTGRESQL_URL]]``.
"""

import sys
import tempfile
import time
import timeit
import uuid
from contextlib import closing, contextmanager
from functools import partial

from tests.transitions.support import start
from trio_durable._records.execution import Parent, Status
from trio_durable._stores.location import open_store
from trio_durable._transitions import lifecycle
from trio_durable._transitions.find import Filter, find

PAGE = 50


def fill(txn, numbers, size):
    """Whatever the size, one page of executions has each rare thing."""
    for n in numbers:
        place = n % (size // PAGE)
        tags = {"region": "eu"} | ({"customer": "rare"} if place == 0 else {})
        parent = None if place == 3 else Parent("n3", b"", b"")
        start(txn, f"n{n}", "rare" if place == 1 else "common", tags=tags, parent=parent)
        if place == 2:
            lifecycle.cancel(txn, f"n{n}")


@contextmanager
def page_readers(size, url):
    """Fill a store, and give a function for each filter that reads its first page."""
    with tempfile.TemporaryDirectory() as directory:
        location = f"{url}?schema=listing_{uuid.uuid4().hex}" if url else directory
        with closing(open_store(location, create=True)) as store:
            step = min(size // 2, 5000)
            for first in range(0, size, step):
                numbers = range(first, first + step)
                store.write(partial(fill, numbers=numbers, size=size), [f"n{n}" for n in numbers])
                if first < size // 2:
                    middle = time.time()
            filters = {
                "rare tag, common status": Filter(tags={"customer": "rare"}, status=Status.QUEUED),
                "common tag, rare status": Filter(tags={"region": "eu"}, status=Status.CANCELLED),
                "common tag, common status": Filter(tags={"region": "eu"}, status=Status.QUEUED),
                "rare function": Filter(function="rare"),
                "rare roots": Filter(roots=True),
                "until half-way": Filter(until=middle),
                "common prefix, rare tag": Filter(prefix="n", tags={"customer": "rare"}),
            }
            yield {
                name: partial(store.read, partial(find, filter=each, limit=PAGE, newest_first=True))
                for name, each in filters.items()
            }


def main(size="1000000", url=None):
    with page_readers(1000, url) as small, page_readers(int(size), url) as large:
        print(f"A page of {PAGE} from {int(size):,} executions, and its ratio to one from 1,000")
        for name in large:
            reads = small[name], large[name]
            assert all(len(read()) == PAGE for read in reads)
            # By turns, as the machine's speed drifts.
            rounds = [[timeit.timeit(read, number=1) for read in reads] for _ in range(30)]
            base, seconds = map(min, zip(*rounds, strict=True))
            print(f"  {name}: {seconds * 1000:.2f} ms, {seconds / base:.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
