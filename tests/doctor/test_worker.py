"""A check that crashes or hangs fails alone, and the next one still runs."""

import os
from contextlib import closing

import psutil
import pytest

from dashtrain.doctor.worker import Worker, run_check
from tests.helpers import eventually

pytestmark = pytest.mark.slow

PLANTED = "tests.doctor.planted"


@pytest.fixture
def run():
    with closing(Worker(os.environ)) as worker:
        yield lambda name, seconds=240: worker.run(f"{PLANTED}:{name}", seconds)


def has_ended(process_id):
    try:
        return psutil.Process(int(process_id)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.skipif(os.name == "nt", reason="It needs signals.")
def test_each_kind_of_crash_is_named_with_its_place_and_gets_a_new_process(run):
    process_ids = [run("name_process").detail]
    assert run("name_process") == ("ok", process_ids[0], "", "", None)
    for name, cause, place in [
        ("abort", "with the signal 6", "in abort"),
        ("leave", "with the status 3", "last words"),
        ("divide", "It raised ZeroDivisionError", "in divide"),
    ]:
        result = run(name)
        assert (result.status, cause in result.detail, place in result.trace) == ("failed", True, True), (
            result
        )
        process_ids.append(run("name_process").detail)
    assert len(set(process_ids)) == 4


def test_a_hung_check_is_ended_with_the_processes_that_it_has_started(run):
    process_ids = [run("name_process").detail, run("start_helper").detail]
    result = run("hang", seconds=1)
    assert (result.status, result.detail) == ("failed", "It did not end within 1 s.")
    assert "--timeout" in result.cure
    eventually(lambda: all(map(has_ended, process_ids)))
    assert run("name_process").status == "ok"


def test_an_error_or_a_warning_of_dashtrain_fails_a_check_in_its_own_words():
    assert run_check(f"{PLANTED}:refuse")[:4] == ("failed", "The cause. The cure.", "", "")
    assert run_check(f"{PLANTED}:complain")[:2] == (
        "failed",
        "A job would get this warning: a kernel failed.",
    )
