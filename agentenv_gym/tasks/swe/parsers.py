"""Reading a test log with a parser of swebench's or swesmith's, in a process of its own.

Those packages take 200 MB once they are imported, and a policy's log could keep one of their
regular expressions busy for ever.
"""

import importlib
import json
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace

from agentenv_gym.errors import HostError, LimitExceeded

SMITH = "swesmith:"

_LANGUAGES = ("python", "c", "go", "java", "javascript", "php", "ruby", "rust")
_CPU_SECONDS = 120


def statuses(parser: str, instance_id: str, log: bytes) -> dict[str, str]:
    """Return the status of each test that a log names."""
    argv = [sys.executable, "-P", __file__, parser, instance_id]
    done = subprocess.run(argv, input=log, capture_output=True, check=False)
    if done.returncode == -signal.SIGXCPU:
        raise LimitExceeded(f"reading the tests' log took over {_CPU_SECONDS} s")
    if done.returncode:
        said = done.stderr[-1000:].decode(errors="replace")
        raise HostError(f"the log parser {parser} ended with {done.returncode}: {said}")
    found: dict[str, str] | str = json.loads(done.stdout.splitlines()[-1])
    if isinstance(found, str):
        raise LimitExceeded(f"the tests' log cannot be read: {found}")
    return found


def find(parser: str, instance_id: str) -> Callable[[str], dict[str, str]]:
    """Return the parser of this name. Raises `KeyError` if there is none."""
    if parser.startswith(SMITH):
        from swesmith.profiles import registry

        profile = registry.get(parser.removeprefix(SMITH))
        return lambda log: profile.log_parser(log)
    modules = (importlib.import_module(f"swebench.harness.log_parsers.{x}") for x in _LANGUAGES)
    parsers = {x: y for each in modules for x, y in vars(each).items() if x.startswith("parse_")}
    parse = parsers[parser]
    return lambda log: parse(log, SimpleNamespace(instance_id=instance_id))


def _main() -> None:
    parse, log = find(*sys.argv[1:]), sys.stdin.buffer.read().decode(errors="replace")
    seconds = int(time.process_time()) + _CPU_SECONDS
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
    try:
        print(json.dumps(parse(log)))
    except Exception as error:
        # The policy's code wrote the log, so this must not pass for a fault of the host.
        print(json.dumps(f"{error!r:.200}"))


if __name__ == "__main__":
    _main()
