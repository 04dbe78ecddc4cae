"""A store from an earlier release gives the same answers that the `Reader` of that release gave."""

import gzip
import json
import os
from pathlib import Path

import msgspec
import numpy as np
import pytest

import dashtrain
from dashtrain.store.maintenance import delete_session

RELEASED = sorted((Path(__file__).parent / "released").glob("*.db.gz"))


@pytest.fixture(params=RELEASED, ids=lambda path: path.name)
def answers(request, store):
    store.write_bytes(gzip.decompress(request.param.read_bytes()))
    return json.loads(gzip.decompress(Path(str(request.param).replace(".db.", ".json.")).read_bytes()))


def assert_whole(answers):
    reader = dashtrain.read()
    for method, arguments, options, expected in answers:
        answer = getattr(reader, method)(*arguments, **options)
        if isinstance(answer, tuple):
            answer = answer._asdict()
        if isinstance(answer, msgspec.Struct):
            answer = msgspec.json.decode(msgspec.json.encode(answer))
        for column, values in expected.items():
            actual = answer[column].tolist() if isinstance(answer[column], np.ndarray) else answer[column]
            np.testing.assert_equal(actual[: len(values)] if method == "sessions" else actual, values)
    assert len(reader.spans("job")["step"]) == len(reader.media("job")["step"]) == 0


@pytest.mark.parametrize("is_archived", [False, True])
def test_it_is_read_whole_and_left_unchanged(answers, store, monkeypatch, is_archived):
    before = store.read_bytes()
    if is_archived:  # File permissions have no effect on root, so this fakes them.
        monkeypatch.setattr(os, "access", lambda *_: False)
    assert_whole(answers)
    assert store.read_bytes() == before


def test_a_new_job_migrates_it_and_loses_nothing(answers):
    with dashtrain.init(id="new") as session, session.span("work"):
        session.log(loss=1, note=dashtrain.Text("new"))
    assert dashtrain.read().media("new")["name"].tolist() == ["note"]
    assert dashtrain.read().spans("new")["name"].tolist() == ["work"]
    assert_whole(answers)


def test_a_job_that_packs_its_scalars_raises_the_format_and_loses_nothing(answers, attempts):
    attempts.log(attempts.begin(), dict.fromkeys(range(2000), 0.5))
    assert attempts.writer.open().execute("PRAGMA user_version").fetchone() == (4,)
    assert dashtrain.read().scalars("s")["value"].tolist() == [0.5] * 2000
    delete_session(attempts.writer.open(), "s")
    assert_whole(answers)
