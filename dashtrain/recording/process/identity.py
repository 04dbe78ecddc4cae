"""Works out the session, the worker and the rank of a job from its arguments and the environment."""

import os
import secrets
import socket
import time

from dashtrain.core import ray_internals
from dashtrain.core.names import MAX_NAME_LENGTH, escape_for_sqlite, parse_name
from dashtrain.core.records import Origin
from dashtrain.recording.process.launch import launcher_rank, parse_count


def make_origin(*, name: object, id: object, project: object, worker: object) -> Origin:
    """Return the origin of a new attempt. An argument takes priority over its environment variable.

    The origin's session is "" if no id is set. A wrong argument raises `ArgumentError`.
    """
    session = parse_name("id", id, "DASHTRAIN_SESSION")
    if name is None and (ray_job := ray_internals.read_job()):
        name = ray_job.name[:MAX_NAME_LENGTH]
    rank = launcher_rank()
    worker_name = parse_name("worker", worker)
    if worker_name is None:
        worker_name = "0" if rank is None else str(rank)
    rank_in_name = parse_count(worker_name)
    if rank_in_name is not None:
        rank = rank_in_name
    return Origin(
        writer=secrets.token_hex(16),
        session="" if session is None else session,
        name=parse_name("name", name),
        project=parse_name("project", project, "DASHTRAIN_PROJECT"),
        worker=worker_name,
        rank=rank,
        host=escape_for_sqlite(socket.gethostname()),
        process=os.getpid(),
        started=time.time(),
        start_step=0,
    )
