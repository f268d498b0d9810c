from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from .test_conformance import open_at
from .test_postgres_opening import schema_of


@pytest.fixture
def opened():
    with ExitStack() as stack:
        yield lambda url: stack.enter_context(closing(open_at(url)))


@pytest.fixture
def direct(postgres_url, opened):
    return opened(postgres_url)


@pytest.fixture
def proxied(postgres_url, postgres_proxy, opened):
    return opened(postgres_proxy.route(postgres_url))


@pytest.fixture
def shows(request, location):
    """Whether a text is anywhere in the store's files, or in its dump."""

    def shows(text):
        if "://" not in location:
            return text.encode() in Path(location, "data.mdb").read_bytes()
        dump = request.getfixturevalue("postgres_cluster").dump(location)
        return text in dump or text.encode().hex() in dump

    return shows


@pytest.fixture
def by_hand(postgres_cluster, postgres_url):
    """Run a command in a person's session, whose transaction stays open."""
    import psycopg

    options = f"-c search_path={schema_of(postgres_url)}"
    with psycopg.connect(postgres_cluster.url, options=options) as connection:
        yield lambda command: connection.execute(command).connection
