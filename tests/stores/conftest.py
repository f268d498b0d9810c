from contextlib import ExitStack, closing

import pytest

from .test_conformance import open_at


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
