"""What an imported task expects of its tests. The file that holds this never enters a VM."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Literal

from pydantic import BaseModel

from agentenv_gym.errors import SetupError

FILE = "swe-bench.json"
"""Its name among a task's tests."""
REPOSITORY = "/testbed"
START, END = ">>>>> Start Test Output", ">>>>> End Test Output"
"""The lines in the log between which the tests run."""

_PASSING = ("PASSED", "XFAIL")


class Expectation(BaseModel, frozen=True):
    """The tests that decide an instance, how their log is read, and which files are theirs."""

    format: Literal[1] = 1
    instance_id: str
    parser: str
    """The name of one of swebench's log parsers, or `swesmith:` and that of a repository."""
    fail_to_pass: list[str]
    pass_to_pass: list[str]
    lists_failures_only: bool = False
    test_files: list[str]
    fixed_files: list[str]
    """The files that the published fix changes."""

    def rewards(self, statuses: Mapping[str, str]) -> dict[str, float]:
        """Return whether the instance is resolved, and the share of its tests that are right."""

        def status(test: str) -> str:
            # The parsers of pytest's logs end a test's name at its first space.
            short = test.partition(" ")[0] if "::" in test else test
            unlisted = "PASSED" if self.lists_failures_only else ""
            return statuses.get(test) or statuses.get(short, unlisted)

        right = [status(test) in _PASSING for test in self.fail_to_pass]
        right += [status(test) in (*_PASSING, "SKIPPED") for test in self.pass_to_pass]
        return {"reward": float(all(right)), "tests_passed": sum(right) / len(right)}


def require_extra() -> None:
    if missing := [name for name in ("swebench", "swesmith") if find_spec(name) is None]:
        raise SetupError(
            f"tasks in SWE-bench's format need {' and '.join(missing)}. "
            "Run: pip install 'agentenv-gym[swe]'"
        )
