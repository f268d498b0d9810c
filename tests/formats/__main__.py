"""python -m tests.formats makes the kept stores of this release's format."""

import gzip
import tempfile
import zipfile
from contextlib import closing, contextmanager
from pathlib import Path
from unittest.mock import patch

import trio
import trio.testing

from tests.postgres import Cluster, find_binaries
from tests.stores.test_encryption import with_keys
from tests.world import World
from trio_durable._records.execution import FORMAT
from trio_durable._stores.bulk import migrate
from trio_durable._stores.location import open_raw_store
from trio_durable._values import Codec

from . import stored_app, stored_app_2, stored_app_3
from .conftest import KEPT_KEY
from .stored_app import HERE


def without_paths(codec, error, encode=Codec.encode_error):
    """Keep the checkout's location out of stored tracebacks."""
    return encode(codec, error).replace(f"{HERE.parent.parent}/".encode(), b"")


async def populate(world, apps):
    for app in apps:
        await app.populate(world)


@contextmanager
def keep_lmdb(name, apps, key=None):
    clock = trio.testing.MockClock(autojump_threshold=0)
    with tempfile.TemporaryDirectory() as path:
        with World(path, clock) as world, patch.object(Codec, "encode_error", without_paths):
            if key:
                with_keys(world, key)
            trio.run(populate, world, apps, clock=clock)
        with zipfile.ZipFile(HERE / f"{name}.lmdb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for file in ("format", "data.mdb"):
                archive.write(Path(path, file), file)
        yield path


def keep_postgres(name, path):
    cluster = Cluster(find_binaries())
    try:
        cluster.create()
        url = f"{cluster.url}?schema=kept"
        with (
            closing(open_raw_store(path, create=False)) as source,
            closing(open_raw_store(url, create=True)) as destination,
        ):
            migrate(source, destination)
        (HERE / f"{name}.sql.gz").write_bytes(gzip.compress(cluster.dump(url).encode()))
    finally:
        cluster.destroy()


with keep_lmdb(FORMAT, [stored_app_3, stored_app_2, stored_app]) as directory:
    keep_postgres(FORMAT, directory)
with keep_lmdb(f"encrypted-{FORMAT}", [stored_app_3, stored_app_2], KEPT_KEY):
    pass
