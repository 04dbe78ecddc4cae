"""Tests of starting and stopping the web server, and of serving behind Jupyter's proxy."""

import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from urllib.parse import urljoin, urlsplit

import pytest
import requests
from waitress.channel import HTTPChannel

import dashtrain
from dashtrain.core.lru_cache import LruCache
from dashtrain.dashboard.app import create_app
from dashtrain.dashboard.serving import THREADS, Server
from dashtrain.server import thread_pools
from dashtrain.server.auth.roles import needs
from dashtrain.server.intake import Intake
from dashtrain.server.thread_pools import BATCH_THREADS
from tests.helpers import eventually, record_scalars


def start(app):
    server = Server(app, dashtrain.Settings(port=0))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    return server, thread


def test_a_stop_under_load_never_writes_to_a_closed_pipe(store, monkeypatch):
    """By then, the pipe's file descriptor could belong to another file, such as a checkpoint."""
    write = os.write
    faults = []

    def slow_write(descriptor, data):
        time.sleep(0.02)
        try:
            return write(descriptor, data)
        except OSError as error:
            faults.append(error)
            raise

    def visit(url):
        with suppress(requests.RequestException):
            while requests.get(f"{url}healthz", timeout=60).ok:
                answered.release()

    monkeypatch.setattr(os, "write", slow_write)
    server, thread = start(create_app(store))
    answered = threading.Semaphore(0)
    visitors = [threading.Thread(target=visit, args=[server.url]) for _ in range(4)]
    for visitor in visitors:
        visitor.start()
    assert all(answered.acquire(timeout=60) for _ in range(8))
    server.stop()
    for started_thread in [thread, *visitors]:
        started_thread.join(60)
    server.stop()
    assert faults == [] and not thread.is_alive()
    with pytest.raises(requests.ConnectionError):
        requests.get(server.url, timeout=60)


@pytest.mark.parametrize("is_stuck", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_stop_answers_the_request_under_way_but_does_not_wait_for_ever(store, is_stuck):
    app = create_app(store)
    began = threading.Event()
    may_finish = threading.Event()

    @app.server.get("/slow/answer")
    @needs("viewer")
    def slow():
        began.set()
        may_finish.wait(600 if is_stuck else 0.3)
        return "whole"

    server, thread = start(app)
    with ThreadPoolExecutor() as pool:
        response = pool.submit(requests.get, f"{server.url}slow/answer", timeout=60)
        assert began.wait(60)
        server.stop()
        thread.join(60)
        has_ended = not thread.is_alive()
        may_finish.set()
    assert has_ended
    if is_stuck:
        assert isinstance(response.exception(), requests.ConnectionError)
    else:
        assert response.result().text == "whole"


@pytest.fixture
def serving(store):
    server, thread = start(create_app(store))
    yield server
    server.stop()
    thread.join(60)


def connect(server):
    return HTTPConnection(urlsplit(server.url).netloc, timeout=60)


def ask(connection, path="/healthz"):
    connection.request("GET", path)
    return connection.getresponse().read()


@pytest.mark.slow
def test_a_request_does_no_work_for_idle_connections_which_still_work_and_time_out(serving, monkeypatch):
    connections = [connect(serving) for _ in range(30)]
    assert {ask(connection) for connection in connections} == {b"OK"}
    asked = Counter()
    readable = HTTPChannel.readable
    monkeypatch.setattr(HTTPChannel, "readable", lambda channel: asked.update([channel]) or readable(channel))
    began = time.monotonic()
    for _ in range(100):
        ask(connections[0])
    # An idle connection is looked at once a second.
    assert sorted([0] * 30 + list(asked.values()))[-15] <= time.monotonic() - began + 2

    for connection in connections[:15]:
        connection.close()  # The next request opens a new one, which gets a descriptor that was used before.
    assert {ask(connection) for connection in connections} == {b"OK"}
    serving._server.adj.channel_timeout = serving._server.adj.cleanup_interval = 0
    serving._server.next_channel_cleanup = 0
    for connection in connections:
        assert connection.sock.recv(1) == b""
        connection.close()


@pytest.mark.slow
def test_a_large_response_reaches_a_slow_reader_and_a_malformed_request_is_answered(store):
    app = create_app(store)
    content = random.Random(0).randbytes(20_000_000)
    app.server.get("/large/file")(lambda: content)
    server, thread = start(app)
    with closing(connect(server)) as slow, closing(connect(server)) as other:
        slow.request("GET", "/large/file")
        response = slow.getresponse()
        assert ask(other) == b"OK"
        assert response.read() == content and ask(slow) == b"OK"
        other.sock.sendall(b"nonsense\r\n\r\n")
        assert b"400" in other.sock.recv(100)
    server.stop()
    thread.join(60)


@pytest.mark.slow
@pytest.mark.parametrize("has_waited_too_long", [False, True])
def test_a_page_is_answered_while_more_batches_wait_than_there_are_threads(
    serving, monkeypatch, has_waited_too_long
):
    monkeypatch.setattr(thread_pools, "MAX_QUEUED_SECONDS", 600)
    begun = []
    may_go_on = threading.Event()
    monkeypatch.setattr(Intake, "receive", lambda *_: begun.append(1) or may_go_on.wait())
    connections = [connect(serving) for _ in range(THREADS + BATCH_THREADS + 1)]
    try:
        for connection in connections:
            connection.request("POST", "/api/v1/batches", b"batch")
        eventually(
            lambda: (len(begun), len(serving._pools._batch_pool.queue)) == (BATCH_THREADS, THREADS + 1)
        )
        assert requests.get(f"{serving.url}healthz", timeout=60).ok
        if has_waited_too_long:
            monkeypatch.setattr(thread_pools, "MAX_QUEUED_SECONDS", -1)
    finally:
        may_go_on.set()
    statuses = Counter(connection.getresponse().status for connection in connections)
    for connection in connections:
        connection.close()
    assert statuses[503] == (THREADS + 1 if has_waited_too_long else 0)
    assert statuses[200] == len(begun) == len(connections) - statuses[503]


def test_a_server_frees_idle_caches_by_itself(serving, monkeypatch):
    cache = LruCache(1, idle_seconds=600)
    cache.put("key", "value")
    cache._idle_seconds = 0
    monkeypatch.setattr("dashtrain.dashboard.serving._TIDYING_PERIOD_SECONDS", 0)
    assert requests.get(f"{serving.url}healthz", timeout=60).ok
    eventually(lambda: not cache._entries)


@pytest.mark.parametrize(
    ("path", "page"),
    [
        ("", "overview"),
        ("train/", "overview"),
        ("train/a%2Fb/model", "model"),
        ("setlang/ja?next=/train/help", "help"),
    ],
)
def test_redirects_are_relative_so_that_jupyters_proxy_does_not_repeat_its_prefix(store, path, page):
    record_scalars("a/b", loss=[1.0])
    prefix = "/user/ada/proxy/8050/"
    client = create_app(store, dashtrain.Settings(url_prefix=prefix)).server.test_client()
    location = client.get(f"/{path}", headers={"X-ProxyContextPath": prefix[:-1]}).location
    assert not location.startswith("/")
    assert urlsplit(urljoin(f"http://hub{prefix}{path}", location)).path == f"{prefix}train/{page}"
