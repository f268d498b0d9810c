import re
import subprocess
import sys

from trio_durable import scheduling


def test_the_public_names_are_the_listed_ones_and_are_documented():
    public = {name for name in vars(scheduling) if not name.startswith("_")}
    assert public == set(scheduling.__all__)
    assert all(getattr(scheduling, name).__doc__ for name in public)


def test_importing_it_loads_no_store():
    code = "import sys, trio_durable.scheduling; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [name for name in loaded if re.search("lmdb|postgres|psycopg", name)] == []
