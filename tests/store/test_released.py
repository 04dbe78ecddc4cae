"""Stores that a release wrote, each beside what that release's `Reader` answered."""

import gzip
import json
import os
from pathlib import Path

import msgspec
import numpy as np
import pytest

import dashtrain

RELEASED = sorted((Path(__file__).parent / "released").glob("*.db.gz"))


@pytest.fixture(params=RELEASED, ids=lambda path: path.name)
def answers(request, store):
    store.write_bytes(gzip.decompress(request.param.read_bytes()))
    return json.loads(gzip.decompress(Path(str(request.param).replace(".db.", ".json.")).read_bytes()))


def assert_whole(answers):
    reader = dashtrain.read()
    for method, arguments, options, expected in answers:
        found = getattr(reader, method)(*arguments, **options)
        found = found._asdict() if isinstance(found, tuple) else found
        if isinstance(found, msgspec.Struct):
            found = msgspec.json.decode(msgspec.json.encode(found))
        for column, values in expected.items():
            actual = found[column].tolist() if isinstance(found[column], np.ndarray) else found[column]
            np.testing.assert_equal(actual[: len(values)] if method == "sessions" else actual, values)
    assert len(reader.spans("job")["step"]) == 0


@pytest.mark.parametrize("is_archived", [False, True])
def test_it_is_read_whole_and_left_unchanged(answers, store, monkeypatch, is_archived):
    before = store.read_bytes()
    if is_archived:  # Permissions do not bind root.
        monkeypatch.setattr(os, "access", lambda *_: False)
    assert_whole(answers)
    assert store.read_bytes() == before


def test_a_new_job_migrates_it_and_loses_nothing(answers):
    with dashtrain.init(id="new") as session, session.span("work"):
        session.log(loss=1)
    assert dashtrain.read().spans("new")["name"].tolist() == ["work"]
    assert_whole(answers)
