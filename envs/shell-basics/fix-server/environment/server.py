"""The stock service. Usage: server.py PORT FILE"""

import socketserver
import sys

REASONS = {200: "OK", 400: "Bad Request", 404: "Not Found"}


def load(path):
    with open(path, encoding="utf-8") as file:
        return dict(line.rstrip("\n").rsplit(",", 1) for line in file)


def route(target):
    path, _, query = target.partition("?")
    if path.startswith("/items/"):
        name = path.removeprefix("/items/")
        if name in stock:
            return 200, f"{name}: {stock[name]}\n"
    elif path == "/low":
        parameters = dict(pair.split("=", 1) for pair in query.split("&"))
        names = [name for name, count in stock.items() if count < parameters["below"]]
        return 200, "".join(f"{name}\n" for name in sorted(names))
    return 404, "not found\n"


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        request = self.rfile.readline().decode().split()
        while self.rfile.readline().strip():
            pass
        if len(request) != 3:
            return
        status, body = route(request[1])
        head = (
            f"HTTP/1.0 {status} {REASONS[status]}\r\n"
            "Content-Type: text/plain; charset=utf-8\r\n"
            f"Content-Length: {len(body)}\r\n\r\n"
        )
        self.wfile.write((head + body).encode())


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True


stock = load(sys.argv[2])
with Server(("127.0.0.1", int(sys.argv[1])), Handler) as server:
    server.serve_forever()
