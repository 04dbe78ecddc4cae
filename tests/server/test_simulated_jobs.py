"""The benchmark's simulated jobs send what a real job sends."""

import gzip

import msgspec
import pytest

import dashtrain
from dashtrain.core.records import Batch
from dashtrain.transport import wire

pytestmark = pytest.mark.slow


def test_a_simulated_job_stores_what_a_real_one_does(store, tmp_path):
    from benchmarks.simulated_jobs import NAMES, STATS, SimulatedJob, Template, value_at

    with dashtrain.init(id="real", stats=STATS) as session:
        for step in range(250):
            session.log(dict.fromkeys(NAMES, value_at(step)), step=step)

    app = dashtrain.create_app(store)
    job = SimulatedJob(Template(tmp_path), number=0, steps=250, began=1.7e9)
    for seconds in (0, 6, 24, 30):  # These batches have no report, one, two, and none again.
        body = job.make_body(job.began + seconds)
        batch = msgspec.msgpack.decode(gzip.decompress(body), type=Batch)
        assert len(body) == pytest.approx(len(wire.encode(batch)), rel=0.05)
        assert app.server.test_client().post("/api/v1/batches", data=body).json["sequence"] == batch.sequence
    app._ingest.close()

    reader = dashtrain.read()
    for column in ("name", "step", "value"):
        assert reader.scalars("job0")[column].tolist() == reader.scalars("real")[column].tolist()
    assert set(reader.system("job0")["name"]) >= set(reader.system("real")["name"])
    assert reader.reports("job0")["step"].tolist() == [0, 100, 200]
    assert reader.workers("job0")["status"].tolist() == ["finished"]
