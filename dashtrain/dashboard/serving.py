"""Serves the dashboard with the waitress web server."""

import errno
import logging
import os
import socket
import threading
import time
from contextlib import suppress
from typing import Any, cast

from waitress import wasyncore
from waitress.server import create_server

from dashtrain.core.lru_cache import drop_idle_entries
from dashtrain.dashboard.app import Dashboard
from dashtrain.errors import DashtrainError
from dashtrain.server.auth.gate import MAX_BODY_BYTES
from dashtrain.server.heap import release_free_memory
from dashtrain.server.socket_loop import SocketLoop
from dashtrain.server.thread_pools import ThreadPools
from dashtrain.settings import Settings

THREADS = 16
_RECEIVE_BYTES = 2**17  # Most batches then arrive with one read.
# Windows has only `select`, which takes at most 512 sockets.
MAX_CONNECTIONS = 2000 if os.name == "posix" else 500
_SPARE_OPEN_FILES = 500  # The process needs these for stores and other files, beside its connections.
_TIDYING_PERIOD_SECONDS = 30


class Server:
    """A web server for one dashboard.

    It listens as soon as it is created, so a port that is in use is reported before anything else starts.
    """

    def __init__(self, app: Dashboard, settings: Settings, listener: socket.socket | None = None) -> None:
        _allow_open_files(MAX_CONNECTIONS + _SPARE_OPEN_FILES)
        if listener is None:
            listener = listen(settings.host, settings.port)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        self.url = f"http://{host}:{listener.getsockname()[1]}{settings.url_prefix}"
        self._app = app
        self._is_stopping = False
        self._tidied_at = time.monotonic()
        # This lock keeps `stop` from writing to the wake-up pipe while `run` closes that pipe.
        self._lock = threading.Lock()
        # A first visit requests a dozen scripts at once. Some of them must wait, which needs no warning.
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        self._server: Any = create_server(
            app.server,
            sockets=[listener],
            threads=THREADS,
            connection_limit=MAX_CONNECTIONS,
            max_request_body_size=max(MAX_BODY_BYTES, settings.max_batch_mb * 2**20) + 1,
            recv_bytes=_RECEIVE_BYTES,
            clear_untrusted_proxy_headers=False,  # The gate decides which proxy headers to trust.
            ident="dashtrain",
        )
        self._pools = ThreadPools(self._server.task_dispatcher)
        self._server.task_dispatcher = cast(Any, self._pools)

    def run(self) -> None:
        """Serve until `stop`, Ctrl-C or `SystemExit`. Requests that have begun are answered first."""
        sockets = self._server._map
        loop = SocketLoop(sockets, self._pools.queued)
        try:
            with suppress(KeyboardInterrupt, SystemExit):
                while not self._is_stopping:
                    loop.run_once()
                    self._tidy_up_if_due()
        finally:
            loop.close()
            self._pools.shut_down()
            with self._lock:
                self._is_stopping = True
                # A request thread may write to the wake-up pipe until it ends. The file descriptor of a
                # closed pipe can be reused for any other file, so the pipe stays open if a thread is stuck.
                if self._pools.has_threads:
                    self._server.trigger.del_channel()
                    wasyncore.dispatcher.close(self._server)
                wasyncore.close_all(sockets)
            self._app._ingest.close()
            self._app._keys.close()

    def stop(self) -> None:
        """Make `run` return. Call this from another thread."""
        with self._lock:
            if not self._is_stopping:
                self._is_stopping = True
                self._server.pull_trigger()

    def _tidy_up_if_due(self) -> None:
        """Free what was cached for viewers and jobs that have gone."""
        if time.monotonic() - self._tidied_at >= _TIDYING_PERIOD_SECONDS:
            self._tidied_at = time.monotonic()
            drop_idle_entries()
            self._app._catalog.free_unused_index()
            release_free_memory()


def _allow_open_files(count: int) -> None:
    """Raise the process's limit on open files to `count`, as far as the system allows. -1 means no limit."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


def listen(host: str, port: int) -> socket.socket:
    """Listen on a port, or raise a `DashtrainError` that says what to change. Port 0 picks a free port."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise DashtrainError(
                f"Port {port} on {host} is already in use, perhaps by another dashtrain. "
                "Stop that program, or choose another port with --port (0 picks a free one)."
            ) from error
        raise DashtrainError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Check --host and --port."
        ) from error
