"""A front for a real registry that hands out tokens, as the public registries do."""

import base64
import http.server
import socket
import threading
from contextlib import contextmanager
from urllib.parse import parse_qs, urlsplit

from agentenv_gym.bench.services.proxy import Proxy
from tests.registry_server import PASSWORD, USER

IDENTITY_TOKEN = "a-refresh-token"
BASIC = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()

_TLS_HANDSHAKE = b"\x16"


class _Gate(http.server.BaseHTTPRequestHandler):
    """Gives a token for a login, and sends the holders of one on to the registry."""

    def handle(self):
        # skopeo tries TLS first.
        if self.connection.recv(1, socket.MSG_PEEK) != _TLS_HANDSHAKE:
            super().handle()

    def do_GET(self):
        given = self.headers.get("Authorization")
        if self.path.startswith("/token"):
            is_known = self.server.is_public or given == f"Basic {BASIC}"
            self._give_token(is_known, parse_qs(urlsplit(self.path).query))
        elif given == "Bearer good":
            self._answer(307, Location=f"http://{self.server.registry}{self.path}")
        else:
            challenge = f'Bearer realm="http://{self.headers["Host"]}/token",service="s"'
            self._answer(401, **{"WWW-Authenticate": challenge})

    def do_HEAD(self):
        self.do_GET()

    def do_POST(self):
        # skopeo sends its form as one chunk, and we send ours with its length.
        size = int(self.headers.get("Content-Length", 0)) or int(self.rfile.readline(), 16)
        form = parse_qs(self.rfile.read(size).decode())
        if "Content-Length" not in self.headers:
            self.rfile.read(len(b"\r\n0\r\n\r\n"))
        grant = form.get("grant_type"), form.get("refresh_token")
        self._give_token(grant == (["refresh_token"], [IDENTITY_TOKEN]), form)

    def log_message(self, *arguments):
        pass

    def _give_token(self, is_known, fields):
        if is_known and fields["scope"][0].endswith(":pull"):
            self._answer(200, b'{"access_token": "good"}')
        else:
            self._answer(401)

    def _answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def token_gate(registry, *, is_public):
    """Yield a `Proxy` that leads to the registry through a gate."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Gate) as gate:
        gate.registry, gate.is_public = registry.host, is_public
        threading.Thread(target=gate.serve_forever, args=[0.01], daemon=True).start()
        with Proxy(f"127.0.0.1:{gate.server_port}") as link:
            yield link
        gate.shutdown()
