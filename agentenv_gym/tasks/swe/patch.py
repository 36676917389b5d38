"""Which of a policy's changes to a repository are its patch."""

import posixpath
import re
import sys

from agentenv_gym.guest.constants import ADDED
from agentenv_gym.sandbox.vm.client.inspection import Change
from agentenv_gym.tasks import runners
from agentenv_gym.tasks.swe.expectation import REPOSITORY, Expectation

# These are git's own files, what tools generate, and what Python runs without being asked to.
_NEVER = re.compile(
    r"(?:^|/)(?:\.git|__pycache__|\.pytest_cache|\.tox|\.?venv|node_modules|site-packages"
    r"|[^/]*(?:egg|dist)-info|(?:site|user)customize[^/]*|\.gitattributes)(?:/|$)|\.(?:pyc|pth)$",
    re.IGNORECASE,
)
# A new module of such a name, in a folder on the path, would be imported by the test runner.
_RUNNERS_MODULES = sys.stdlib_module_names | {
    *("pytest", "_pytest", "pluggy", "py", "iniconfig", "packaging", "pygments", "attr", "org"),
    *("exceptiongroup", "tomli", "toml", "pip", "setuptools", "pkg_resources", "tox", "distutils"),
    *(
        "importlib_metadata",
        "more_itertools",
        "six",
        "wcwidth",
        "atomicwrites",
        "typing_extensions",
    ),
}
_ON_THE_PATH = re.compile(r"(?:src/|lib/)?(\w+)(?:/__init__)?\.(?:py|[\w.-]*so)")


class PatchFilter:
    """Leaves out tests and their settings, unless the published fix shows them to be source."""

    def __init__(self, expected: Expectation) -> None:
        self._tests, self._fixed = set(expected.test_files), set(expected.fixed_files)
        # Django's own test client, for one, is in django/test.
        self._source_folders = {
            posixpath.dirname(x) for x in self._fixed if "/" in runners.test_folder(x)
        }

    def keeps(self, change: Change) -> bool:
        path = change.path.removeprefix(f"{REPOSITORY}/")
        if change.is_folder or path == change.path:
            return False
        if path in self._fixed:
            return True
        if path in self._tests or _NEVER.search(path) or runners.is_settings(path):
            return False
        module = _ON_THE_PATH.fullmatch(path)
        if change.kind == ADDED and module and module[1] in _RUNNERS_MODULES:
            return False
        is_source = posixpath.dirname(path) in self._source_folders
        return not (runners.is_test(path) or (runners.test_folder(path) and not is_source))
