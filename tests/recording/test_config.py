"""A `StatsConfig` from an earlier release, or of a user's subclass, works like any other."""

import dataclasses
import pickle

import numpy as np
import pytest

import dashtrain
from dashtrain import StatsConfig
from tests.helpers import run_script
from tests.releases import RELEASES, RELEASES_BEFORE_MEDIA, unpack_release

SAVE_CONFIG = """
    import pickle, sys
    import dashtrain

    with open(sys.argv[1], "wb") as file:
        pickle.dump(dashtrain.StatsConfig(every=2, exclude=["*.bias"], rules={"dead_units": "off"}), file)
"""


@pytest.mark.slow
@pytest.mark.parametrize("commit", RELEASES)
def test_a_released_pickle_has_the_defaults_of_the_newer_fields(commit, tmp_path):
    path = tmp_path / "stats.pickle"
    run_script(SAVE_CONFIG, path, **unpack_release(commit, tmp_path))
    loaded = pickle.loads(path.read_bytes())
    assert ("nan_origin" not in vars(loaded)) == (commit in RELEASES_BEFORE_MEDIA)

    expected = StatsConfig(every=2, exclude=["*.bias"], rules={"dead_units": "off"})
    assert loaded == expected
    assert hash(loaded) == hash(expected)
    assert repr(loaded) == repr(expected)
    assert dataclasses.asdict(loaded) == dataclasses.asdict(expected)
    changes = {"every": 5, "signals": {"momentum": True}}
    assert dataclasses.replace(loaded, **changes) == dataclasses.replace(expected, **changes)


def test_a_subclass_that_cannot_be_hashed_gets_its_reports():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class TaggedConfig(StatsConfig):
        tags: list[str]

    with dashtrain.init(id="tagged", stats=TaggedConfig(tags=["baseline"])) as session:
        session.report(0, gradients={"weight": np.arange(10.0)})
    assert sum(dashtrain.read().histogram("tagged", "gradients", "weight").counts) == 10
