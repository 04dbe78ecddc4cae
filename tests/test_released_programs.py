"""Programs and files that were made with an earlier release keep working with this one."""

import json
import pickle

import numpy as np
import pytest
from click.testing import CliRunner

import dashtrain
from dashtrain.cli import main
from tests.helpers import ROOT, run_script
from tests.releases import RELEASES, unpack_release

pytestmark = pytest.mark.slow

JOB = """
    import sys
    import numpy as np
    import dashtrain

    with dashtrain.init(id="old", store=sys.argv[1], config={"rate": 0.1}, start_step=0) as session:
        for step in range(30):
            with session.span("work"):
                session.log(loss=np.nan if step >= 25 else 1 / (1 + step), step=step)
            if step % 10 == 0:
                weights = {"fc.weight": np.full((2, 3), step + 1.0)}
                session.report(step, parameters=weights, gradients=weights, learning_rates=0.1)
"""

DESCRIBE_INTERFACE = """
    import inspect, json
    import click
    import dashtrain
    from dashtrain.cli import main

    functions = {}
    for name in dashtrain.__all__:
        value = getattr(dashtrain, name)
        if name not in ("DashtrainError", "Reader", "Session"):  # Users do not create these themselves.
            functions[name] = value
        if inspect.isclass(value):
            methods = inspect.getmembers(value, inspect.isfunction)
            functions |= {f"{name}.{method}": code for method, code in methods if not method.startswith("_")}

    promises = []
    for name, function in functions.items():
        promises.append(name)
        for position, parameter in enumerate(inspect.signature(function).parameters.values()):
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                promises.append(f"{name} takes {parameter.name} by keyword")
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                promises.append(f"{name} takes an argument at position {position}")
            if parameter.default is not parameter.empty:
                promises.append(f"{name} has a default for {parameter.name}")

    def describe_command(name, command):
        flags = [flag for option in command.params for flag in option.opts + option.secondary_opts]
        promises.extend([name, *(f"{name} {flag}" for flag in flags if flag.startswith("-"))])
        context = click.Context(command)
        for child_name in command.list_commands(context) if isinstance(command, click.Group) else ():
            describe_command(f"{name} {child_name}", command.get_command(context, child_name))

    describe_command("dashtrain", main)
    for rule in dashtrain.create_app(None).server.url_map.iter_rules():
        if rule.rule.startswith(("/api", "/train", "/remoteReceive", "/healthz", "/setlang")):
            path = "/".join("*" if part.startswith("<") else part for part in rule.rule.split("/"))
            promises.extend(f"{method} {path}" for method in rule.methods)
    print(json.dumps(promises))
"""


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    options = unpack_release(request.param, tmp_path_factory.mktemp("release"))
    location, _ = run_script("import dashtrain; print(dashtrain.__file__)", **options)
    assert request.param in location
    return options


def assert_holds_the_job(reader):
    assert reader.sessions()["status"].tolist() == ["finished"]
    assert reader.info("old").config == {"rate": 0.1}
    expected_losses = [1 / (1 + step) for step in range(25)] + [np.nan] * 5
    np.testing.assert_equal(reader.scalars("old", "loss")["value"], expected_losses)
    assert reader.tensors("old", "gradients")["mean"].tolist() == [1, 11, 21]
    assert reader.spans("old")["name"].tolist().count("work") == 30
    findings = reader.findings("old")
    assert (findings["rule"][0], findings["step"][0]) == ("non_finite", 25)


def test_every_released_argument_flag_and_route_is_still_there(release):
    released = set(json.loads(run_script(DESCRIBE_INTERFACE, **release)[0]))
    current = set(json.loads(run_script(DESCRIBE_INTERFACE, cwd=ROOT)[0]))
    assert len(released) > 300
    assert {"dashtrain serve --port", "dashtrain token create --role"} <= released
    assert sorted(released - current) == []


def test_a_released_jobs_store_is_read_whole(release, store):
    run_script(JOB, store, **release)
    assert_holds_the_job(dashtrain.read(store))


def test_a_released_job_and_reader_work_with_this_server(release, hosted):
    hosted.start()
    _, console = run_script(JOB, hosted.url, **release)
    assert "step 25" in console
    assert_holds_the_job(dashtrain.read(hosted.url))
    read = """
        import sys
        import dashtrain

        reader = dashtrain.read(sys.argv[1])
        print(reader.tensors("old", "gradients")["mean"].tolist(), reader.findings("old")["rule"][0])
    """
    assert run_script(read, hosted.url, **release)[0] == "[1.0, 11.0, 21.0] non_finite\n"


def test_a_released_jobs_spool_is_delivered(release, hosted):
    run_script(JOB, hosted.url, warns=True, **release)  # The server is not running yet.
    hosted.start()
    result = CliRunner().invoke(main, ["sync"])
    assert result.exit_code == 0, result.output
    assert_holds_the_job(dashtrain.read(hosted.url))


def test_released_pickles_load_and_work(release, tmp_path):
    """Checkpoints and Spark results hold these classes, under the name of their module."""
    save = """
        import pickle, sys
        import dashtrain

        with dashtrain.WorkerTimer() as timer:
            list(timer.batches([1, 2, 3]))
        stats = dashtrain.StatsConfig(every=2, gradients=dashtrain.TensorConfig(bins=7))
        with open(sys.argv[1], "wb") as file:
            pickle.dump((stats, dashtrain.Settings(port=9000), timer.build()), file)
    """
    run_script(save, tmp_path / "saved.pickle", **release)
    stats, settings, worker_stats = pickle.loads((tmp_path / "saved.pickle").read_bytes())
    assert settings == dashtrain.Settings(port=9000)
    assert worker_stats["WorkerFlatMapTotalExampleCount"] == [3]
    assert stats == dashtrain.StatsConfig(every=2, gradients=dashtrain.TensorConfig(bins=7))
    with dashtrain.init(id="new", stats=stats) as session:
        session.report(0, gradients={"weight": np.arange(10.0)})
    assert len(dashtrain.read().histogram("new", "gradients", "weight").counts) == 7
