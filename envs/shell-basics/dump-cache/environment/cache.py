"""An in-memory cache. Reads its entries from standard input, one KEY=VALUE on each line."""

import socketserver
import sys

PAGE_SIZE = 16
HELP = f"""\
GET KEY      the key's value
SCAN CURSOR  the next cursor, then up to {PAGE_SIZE} keys; the first and the last cursor are 0
QUIT         close the connection"""

entries = dict(line.rstrip("\n").split("=", 1) for line in sys.stdin)


def answer(words):
    match words:
        case ["HELP"]:
            return HELP
        case ["GET", key]:
            return entries.get(key, "ERROR no such key")
        case ["SCAN", cursor] if cursor.isdecimal():
            start = int(cursor)
            end = start + PAGE_SIZE
            return " ".join([str(end if end < len(entries) else 0), *list(entries)[start:end]])
        case _:
            return "ERROR unknown command, try HELP"


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        for line in self.rfile:
            words = line.decode(errors="replace").split()
            if words == ["QUIT"]:
                return
            self.wfile.write(f"{answer(words)}\n".encode())


with socketserver.ThreadingTCPServer(("127.0.0.1", 7070), Handler) as server:
    server.serve_forever()
