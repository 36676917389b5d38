"""Usage: site_server.py CONFIG. Serves each folder under [routes] at its path."""

import configparser
import socketserver
import sys
from pathlib import Path

config = configparser.ConfigParser()
config.read(sys.argv[1])
routes = {prefix: Path(folder) for prefix, folder in config["routes"].items()}
for folder in routes.values():
    if not folder.is_dir():
        sys.exit(f"{folder} is not a folder")


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        words = self.rfile.readline().decode().split()
        while self.rfile.readline().strip():
            pass
        target = words[1] if words[1:] else ""
        prefix = max(filter(target.startswith, routes), key=len, default=None)
        path = prefix and (routes[prefix] / target[len(prefix) :]).resolve()
        if path and path.is_file() and path.is_relative_to(routes[prefix]):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + path.read_bytes())
        elif words:
            self.wfile.write(b"HTTP/1.0 404 Not Found\r\n\r\n")


socketserver.TCPServer.allow_reuse_address = True
with socketserver.TCPServer(("127.0.0.1", config.getint("server", "port")), Handler) as server:
    server.serve_forever()
