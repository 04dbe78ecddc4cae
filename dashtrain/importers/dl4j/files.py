"""The SQLite files of DL4J's `J7FileStatsStorage`."""

from collections.abc import Iterator

from dashtrain.importers.dl4j import messages
from dashtrain.importers.dl4j.streams import Stream, origin_of
from dashtrain.importers.entries import Entry, Source
from dashtrain.records import Origin
from dashtrain.store.foreign import read_dl4j_rows

MAPDB_ADVICE = (
    "It is a MapDB file of DL4J's FileStatsStorage, which only Java can read. Open it there, and pass "
    "each record "
    'of getAllStaticInfos and getAllUpdatesAfter to a RemoteUIStatsStorageRouter("http://127.0.0.1:8050") '
    "while dashtrain serves."
)


def read_stats_file(source: Source) -> Iterator[Entry]:
    streams: dict[str, tuple[Origin, Stream]] = {}
    for java_class, data, done in read_dl4j_rows(source.path):
        source.done = done
        if (message := messages.decode(java_class, data)) is None:
            source.notes[f"records of the class {java_class[:200]}, which is not shown, were skipped"] += 1
            continue
        origin = origin_of(message)
        origin, stream = streams.setdefault(origin.writer, (origin, Stream()))
        yield from ((origin, record) for record in stream.take(message))
