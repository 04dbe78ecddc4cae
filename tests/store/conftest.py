import itertools
from contextlib import closing, contextmanager

import pytest

from dashtrain.core.records import Batch, Origin, Points
from dashtrain.store.catalog import Catalog
from dashtrain.store.writer import StoreWriter


class Attempts:
    """Writes batches of one worker straight into a store, in whatever order a test likes."""

    def __init__(self, writer):
        self.writer = writer
        self._sequence = itertools.count()

    def begin(self, start_step=0):
        origin = Origin(f"w{next(self._sequence)}", "s", None, None, "0", 0, "host", 1, 1000.0, start_step)
        self.send(origin)
        return origin

    def send(self, origin, *records, **options):
        batch = Batch(origin, next(self._sequence), list(records), **options)
        self.writer.append(batch)
        return batch

    def log(self, origin, values):
        return self.send(
            origin, Points("scalar", "loss", list(values), [1001.0] * len(values), list(values.values()))
        )

    @contextmanager
    def data(self):
        with Catalog([self.writer.place]).open("s") as session:
            yield session.worker()


@pytest.fixture
def attempts(store):
    with closing(StoreWriter(store)) as writer:
        yield Attempts(writer)
