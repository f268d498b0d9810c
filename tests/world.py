"""A real store on trio's virtual clock, which engines can open, crash on and open again."""

from contextlib import asynccontextmanager
from datetime import UTC, datetime

from trio_durable import Engine

from .internals import (
    LmdbStore,
    Writer,
    is_url,
    open_runtime,
    open_store,
    options_for_tests,
    runtime_of,
)

START = datetime(2030, 1, 1, tzinfo=UTC)


class Retimed:
    """A store whose time is another clock's."""

    def __init__(self, store, clock):
        self._store = store
        self.now = clock

    def __getattr__(self, name):
        return getattr(self._store, name)

    def read(self, query):
        return self._store.read(self._retimed(query))

    def write(self, change, ids=()):
        return self._store.write(self._retimed(change), ids)

    def _retimed(self, use):
        def retimed(view):
            view.now = self.now()
            return use(view)

        return retimed


class World:
    def __init__(self, location, clock):
        self.clock = clock
        self._origin = START.timestamp()
        if is_url(location):
            store = open_store(location, create=True)
        else:
            store = LmdbStore(location, throwaway=True)
        self.store = Retimed(store, self.now)
        self.writer = Writer(self.store)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.store.close()

    def now(self):
        return self._origin + self.clock.current_time()

    def set_time(self, when):
        """Jump the store's clock, and not trio's, to an aware datetime."""
        self._origin += when.timestamp() - self.now()

    @asynccontextmanager
    async def engine(self, functions=(), *, replace=None, **options):
        """Like `open_engine`. Several may be open at once."""
        settings = options_for_tests(functions, replace, options)
        async with open_runtime(self.writer, settings) as runtime:
            yield Engine(runtime)


def crash(engine):
    """Stop an engine as kill -9 would. Its block ends, silently, at the next await."""
    runtime_of(engine).halt()
