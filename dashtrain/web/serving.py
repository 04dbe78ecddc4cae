"""Serving the dashboard on waitress."""

import errno
import logging
import socket
from typing import Any

from waitress.server import create_server

from dashtrain.errors import DashtrainError
from dashtrain.settings import Settings
from dashtrain.web.app import Dashboard

THREADS = 8
MAX_CONNECTIONS = 200
MAX_BODY_BYTES = 8 * 2**20


class Server:
    """Listens from the moment it is made, so a busy port is known before anything else starts."""

    def __init__(self, app: Dashboard, settings: Settings) -> None:
        listener = _listen(settings.host, settings.port)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        self.address = f"http://{host}:{listener.getsockname()[1]}/"
        # A first visit asks for a dozen bundles at once. That some of them wait is no news.
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        self._server: Any = create_server(
            app.server,
            sockets=[listener],
            threads=THREADS,
            connection_limit=MAX_CONNECTIONS,
            max_request_body_size=MAX_BODY_BYTES,
            ident="dashtrain",
        )

    def run(self) -> None:
        """Until Ctrl-C or `SystemExit`."""
        self._server.run()


def _listen(host: str, port: int) -> socket.socket:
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
