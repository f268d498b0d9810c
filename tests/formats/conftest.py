import base64
import gzip
import io
import shutil
import subprocess
import zipfile

import pytest

from tests.programs import ROOT

from .stored_app import HERE

RELEASES = {1: "b0cec1b", 2: "9369d6e"}
KEPT_KEY = base64.b64encode(bytes(range(32))).decode()


@pytest.fixture(params=sorted(path.name for path in HERE.glob("[0-9]*")))
def kept(request, tmp_path):
    """The location of a copy of each kept store."""
    if ".lmdb" in request.param:
        shutil.unpack_archive(HERE / request.param, tmp_path / "kept")
        return str(tmp_path / "kept")
    content = gzip.decompress((HERE / request.param).read_bytes())
    cluster = request.getfixturevalue("postgres_cluster")
    cluster.sql("DROP SCHEMA IF EXISTS kept CASCADE")
    cluster.sql(content.decode() + "; RESET ALL")
    return f"{cluster.url}?schema=kept"


@pytest.fixture(scope="session")
def released(request, tmp_path_factory):
    """A directory that holds the package as it was released with a format, by default the first."""
    commit = RELEASES[getattr(request, "param", 1)]
    command = ["git", "-C", ROOT, "archive", "--format=zip", commit, "trio_durable"]
    done = shutil.which("git") and subprocess.run(command, capture_output=True)
    if not done or done.returncode:
        pytest.skip("the released code comes from git's history, which this copy lacks")
    directory = tmp_path_factory.mktemp("released")
    zipfile.ZipFile(io.BytesIO(done.stdout)).extractall(directory)
    return directory
