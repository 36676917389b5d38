"""Usage: judge.py FUNCTION. Exits with 0 if that function of /app/solution.py passes check.py.

The solution runs in another process, as nobody, and only plain values come back from it. So it sees
no expected value, and cannot end this process or return an object that is equal to everything.
"""

import ast
import marshal
import os
import sys
from io import BufferedIOBase

NOBODY = 65534
MAX_REPLY_BYTES = 1 << 20


def plain(value: object) -> object:
    for kind in list, tuple, set:
        if isinstance(value, kind):
            return kind(map(plain, value))
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    return value


def serve(source: bytes, name: str, calls: BufferedIOBase, replies: BufferedIOBase) -> None:
    for stream in 1, 2:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    module = type(sys)("solution")
    sys.modules[module.__name__] = module
    exec(source, vars(module))
    while True:
        replies.write(f"{plain(getattr(module, name)(*marshal.load(calls)))!a}\n".encode())
        replies.flush()


def pipe() -> tuple[BufferedIOBase, BufferedIOBase]:
    reader, writer = os.pipe()
    return open(reader, "rb"), open(writer, "wb")


def main(name: str) -> None:
    with open("/app/solution.py", "rb") as file:
        source = file.read()
    (their_calls, calls), (replies, their_replies) = pipe(), pipe()
    # The fork comes first, so that the tests are not in the solution's memory.
    if os.fork() == 0:
        try:
            calls.close()
            serve(source, name, their_calls, their_replies)
        finally:
            os._exit(1)
    their_calls.close()
    their_replies.close()

    def candidate(*arguments: object) -> object:
        calls.write(marshal.dumps(arguments))  # type: ignore[arg-type]
        calls.flush()
        reply = replies.readline(MAX_REPLY_BYTES)
        if not reply:
            sys.exit(f"fail: the solution raised or exited on {arguments!r:.200}")
        return ast.literal_eval(reply.decode())

    with open("/tests/check.py", "rb") as file:
        exec(file.read() + b"\ncheck(__candidate__)", {"__candidate__": candidate})
    print("pass")


if __name__ == "__main__":
    main(sys.argv[1])
