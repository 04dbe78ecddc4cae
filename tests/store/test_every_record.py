"""Every sort of record goes through resume, sync, backup and prune, and every table has an owner."""

import sqlite3
from contextlib import closing
from typing import get_args

import pytest
from click.testing import CliRunner

from dashtrain.cli import main
from dashtrain.core.records import Batch, Facts, Origin, Points, Record, SpanSummary, is_repeatable
from dashtrain.store import schema
from dashtrain.store.catalog import Catalog
from dashtrain.store.connection import editing
from dashtrain.store.families import FAMILIES, group_by_family
from dashtrain.store.quotas import LIMITS
from dashtrain.store.sessions.tables import WORKER_TABLES
from dashtrain.store.writer import StoreWriter
from tests.hosted import Hosted
from tests.store.samples import ATTEMPTS, SAMPLES, TIME

ALL_SAMPLES = [sample for samples in SAMPLES.values() for sample in samples]
every_sample = pytest.mark.parametrize("sample", ALL_SAMPLES, ids=lambda sample: sample.name)

# These tables hold no data of any session.
STORE_TABLES = {"_changes", "_powers_of_two", "_tokens", "_sign_ins", "_views", "sqlite_sequence"}


def make_origin(session, number, start_step=0):
    return Origin(f"{session} {number}", session, None, None, "0", 0, "host", 1, TIME + number, start_step)


def make_batches(sample, session="s", **options):
    """Return one batch for each of the three attempts."""
    return [
        Batch(make_origin(session, number, start_step), 1, sample.make(steps, mark), "finished", **options)
        for number, (start_step, steps, mark) in enumerate(ATTEMPTS)
    ]


def append(store, *batches):
    with closing(StoreWriter(store)) as writer:
        for batch in batches:
            writer.append(batch)


def assert_holds(store, sample, session="s"):
    with Catalog([store], strict=True).open(session) as data:
        assert sample.read(data, None) == sample.current
        for attempt, expected in enumerate(sample.by_attempt):
            assert sample.read(data, attempt) == expected


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def read_all_tables(store):
    with closing(sqlite3.connect(store)) as database:
        names = [name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        return {name: set(database.execute(f"SELECT * FROM {name}")) for name in names}


def read_session_tables(store):
    return {name: rows for name, rows in read_all_tables(store).items() if name not in STORE_TABLES}


@pytest.mark.parametrize("record_type", get_args(Record), ids=lambda record_type: record_type.__name__)
def test_each_record_type_has_samples_and_a_family(record_type):
    assert SAMPLES.get(record_type), f"Add a sample of {record_type.__name__} to tests/store/samples.py."
    for sample in SAMPLES[record_type]:
        records = sample.make([0], 1)
        assert {type(record) for record in records} == {record_type}
        (family,) = [family for family, group in group_by_family(records).items() if group == records]
        assert family.list_names(records).keys() <= LIMITS.keys()


@every_sample
def test_a_resume_takes_over_from_its_start_step(store, sample):
    append(store, *make_batches(sample))
    assert_holds(store, sample)


@every_sample
def test_records_that_arrive_after_a_resume_do_not_win(store, sample):
    batches = make_batches(sample)
    append(store, *(Batch(batch.origin, 0) for batch in batches), *reversed(batches))
    assert_holds(store, sample)


@every_sample
def test_an_attempt_that_arrives_late_is_put_before_the_later_ones(store, sample):
    first, *later = make_batches(sample, is_late=True)
    append(store, *later, first)
    assert_holds(store, sample)


@every_sample
def test_a_repeatable_record_may_be_stored_twice(store, sample):
    records = sample.make([0, 32], 1)
    part = Batch(
        make_origin("s", 0), 1, [record for record in records if is_repeatable(record)], is_part=True
    )
    append(store, part, part, *make_batches(sample))
    assert_holds(store, sample)


@every_sample
def test_sync_copies_it_to_a_file(store, tmp_path, sample):
    append(store, *make_batches(sample))
    run("sync", store, "--to", tmp_path / "copy.db")
    assert_holds(tmp_path / "copy.db", sample)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    hosted = Hosted(tmp_path_factory.mktemp("server"))
    try:
        hosted.start()
        yield hosted
    finally:
        hosted.kill()


@pytest.mark.slow
@every_sample
def test_sync_copies_it_to_a_server(store, server, monkeypatch, sample):
    monkeypatch.setenv("DASHTRAIN_TOKEN", server.token)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    append(store, *make_batches(sample, session=sample.name))
    run("sync", store, "--to", server.url)
    assert_holds(server.store, sample, session=sample.name)


@every_sample
def test_a_backup_holds_it(store, tmp_path, sample):
    append(store, *make_batches(sample))
    run("backup", tmp_path / "backup.db")
    assert_holds(tmp_path / "backup.db", sample)


@every_sample
def test_prune_deletes_it_and_spares_another_session(store, sample):
    append(store, *make_batches(sample, session="kept"))
    run("prune")  # This only removes the span names that were never used.
    before = read_session_tables(store)
    append(store, *make_batches(sample, session="pruned"))
    run("prune", "--session", "pruned")
    assert read_session_tables(store) == before
    assert_holds(store, sample, session="kept")


def test_prune_leaves_no_row_in_any_table(store):
    records = []
    for record_type, samples in SAMPLES.items():
        # These are enough steps for roll-ups. A summary is left out, because it would replace the spans'.
        steps = range(1100 if record_type is Points else 20)
        if record_type is not SpanSummary:
            records += [record for sample in samples for record in sample.make(steps, 1)]
    resume = Batch(make_origin("s", 1, start_step=1090), 1, status="finished")
    append(store, Batch(make_origin("s", 0), 1, records, "finished"), resume)
    with editing(store) as connection:
        connection.execute("INSERT INTO _diagnoses SELECT id, attempt, 0, '', NULL, '', '{}' FROM _workers")
        assert connection.execute("SELECT 1 FROM _envelopes WHERE worker < 0").fetchone()  # Merged shards.

    empty_tables = [name for name, rows in read_session_tables(store).items() if not rows]
    assert not empty_tables, "This test must fill every table, or it proves nothing about that table."
    run("prune", "--session", "s")
    assert [name for name, rows in read_session_tables(store).items() if rows] == []


def test_every_table_has_exactly_one_owner(store):
    append(store, Batch(make_origin("s", 0), 1))
    with editing(store) as connection:
        schema.allow_segments(connection)
    claimed = [*STORE_TABLES, "_sessions", *(table.name for table in WORKER_TABLES)]
    for family in FAMILIES:
        claimed += [table.name for table in family.tables]
        claimed += family.shared_tables
    assert sorted(read_all_tables(store)) == sorted(claimed)


def test_a_late_attempt_leaves_the_labels_of_the_session_in_place(store):
    labelled = Batch(make_origin("s", 1, start_step=5), 1, [Facts.of("labels", {"note": "best"})])
    append(store, labelled, Batch(make_origin("s", 0), 1, is_late=True))
    assert Catalog([store]).list_labels()["s"].note == "best"
