"""Limits the number of different names in one session, for a store that takes batches from other machines."""

from collections import defaultdict

from dashtrain.core.lru_cache import JOB_IDLE_SECONDS, LruCache
from dashtrain.core.records import Batch, Origin
from dashtrain.errors import BatchRefused, TooLarge
from dashtrain.store.connection import Connection
from dashtrain.store.families import FAMILIES, group_by_family
from dashtrain.store.family import NamesByQuota

LIMITS = {
    "workers": 4096,
    "series": 20_000,
    "tensors": 200_000,
    "kinds of table": 64,
    "span names": 1000,
    "names of media": 20_000,
}
_MAX_CACHED_NAMES = 500_000
_SESSION_OVERHEAD_NAMES = 100  # A session takes this much room in the cache even if it has no names.


class Quotas:
    """Counts the names in each session. Only the one thread that writes to the store may use it."""

    def __init__(self) -> None:
        self._names_by_session: LruCache[NamesByQuota] = LruCache(_MAX_CACHED_NAMES, JOB_IDLE_SECONDS)

    def admit(self, connection: Connection, batch: Batch) -> None:
        """Count the batch's new names towards its session's quotas.

        Raises `TooLarge` if they exceed a quota, and `BatchRefused` if the writer's id is somebody else's.
        Nothing is counted in either case.
        """
        _check_writer_id(connection, batch.origin)
        query = "SELECT id, started FROM _sessions WHERE key = ?"
        session_row = connection.execute(query, (batch.origin.session,)).fetchone()
        # With the row in the key, a session that was deleted and recorded again starts from zero.
        cache_key = (batch.origin.session, session_row)
        counted = self._names_by_session.get(cache_key)
        if counted is None:
            counted = _list_stored_names(connection, batch.origin.session)

        new_names = {quota: names - counted[quota] for quota, names in _list_names(batch).items()}
        for quota, names in new_names.items():
            if names and len(counted[quota]) + len(names) > LIMITS[quota]:
                raise TooLarge(
                    f"The session is over the limit of {LIMITS[quota]:,} {quota}, at {min(names)!r:.100}."
                )
        for quota, names in new_names.items():
            counted[quota] |= names
        if session_row:
            size = _SESSION_OVERHEAD_NAMES + sum(map(len, counted.values()))
            self._names_by_session.put(cache_key, counted, size)


def _check_writer_id(connection: Connection, origin: Origin) -> None:
    owner = connection.execute(
        """SELECT s.key, w.name FROM _attempts a JOIN _workers w ON w.id = a.worker
           JOIN _sessions s ON s.id = w.session WHERE writer = ?""",
        (origin.writer,),
    ).fetchone()
    if owner not in (None, (origin.session, origin.worker)):
        raise BatchRefused("This writer's id belongs to another session or worker.")


def _list_names(batch: Batch) -> NamesByQuota:
    names = {"workers": {batch.origin.worker}}
    for family, records in group_by_family(batch.records).items():
        names |= family.list_names(records)
    return names


def _list_stored_names(connection: Connection, session: str) -> NamesByQuota:
    query = "SELECT w.id, w.name FROM _workers w JOIN _sessions s ON s.id = w.session WHERE s.key = ?"
    worker_names = dict(connection.execute(query, (session,)))
    names: NamesByQuota = defaultdict(set, workers=set(worker_names.values()))
    for family in FAMILIES:
        names |= family.list_stored_names(connection, list(worker_names))
    return names
