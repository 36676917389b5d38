"""Listens on the port that it reads from its input, and hangs up on every caller."""

import socket

with socket.create_server(("127.0.0.1", int(input()))) as server:
    while True:
        server.accept()[0].close()
