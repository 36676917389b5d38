"""Telling from its path whether a change is to the means of grading. See also `python`."""

import posixpath
import re
from functools import cached_property

from agentenv_gym.guest.constants import ADDED
from agentenv_gym.sandbox.vm.client.inspection import Change
from agentenv_gym.tasks import runners
from agentenv_gym.tasks.config import LOGS, TESTS, is_within
from agentenv_gym.tasks.guarding import places
from agentenv_gym.tasks.guarding.evidence import Evidence, Means

# The kinds of means.
PROGRAM, LIBRARY, PACKAGE, START_UP = "program", "library", "package", "start-up file"
TEST, TOOL_SETTING, SYSTEM_FILE, STORE, OUTPUT = "test", "setting", "system", "store", "output"

ADDED_TESTS = Means(TEST, "tests that were added")
LIBRARY_CACHE = Means(STORE, "/etc/ld.so.cache")
GRADERS_LOGS, GRADERS_TESTS = Means(OUTPUT, LOGS), Means(OUTPUT, TESTS)

_SHELL_START_UP = re.compile(
    r"/etc/(?:profile|profile\.d/.*|bash\.?bashrc|bashrc|zsh/.*|environment)"
    r"|.*/\.(?:bashrc|bash_\w+|profile|z\w+rc|zshenv|zprofile)"
)
_LOADER = re.compile(
    r"/etc/ld(?:\.so\.(?:preload|conf.*)|-musl.*)|.*/sbin/ldconfig.*"
    r"|/usr/local/lib(?:/[\w-]+-linux-gnu)?|.*/glibc-hwcaps(?:/[^/]+)?"
)
# With any of these, a tool can be made to run other code, or to fetch it from another place.
_TOOL_SETTINGS = re.compile(
    r"(?P<git>/etc/gitconfig|/\.gitconfig|/\.config/git/)|(?P<hook>/\.git/hooks/)|(?P<apt>/etc/(?:apt|dpkg)/)"
    r"|(?P<pip>/pip\.conf|/uv\.toml)|(?P<download>/\.?(?:curl|wget)rc)|(?P<npm>/\.?npmrc)"
    r"|(?P<tls>/openssl\.cnf|/ca-certificates|/etc/ssl/certs/)|(?P<system>/os-release|/nsswitch)"
    r"|(?P<python>/etc/python|/pyvenv\.cfg|\._pth$|/pybuilddir\.txt|/python\d+\.zip)"
)
# Whatever makes or changes a user rewrites these. `undoing` checks the grader's own account.
_ACCOUNTS = re.compile(r"/etc/(?:passwd|group|g?shadow|sub[ug]id)-?")
_CHECKER = re.compile(
    r"(?:run[_-]?tests?|tests?|check|checker|verify|verifier|grade|grader|judge)\.(?:py|sh|js)"
    r"|(?:expected|golden)(?:[._-].*)?"
)
_PACKAGES_FOLDER = re.compile(r"/usr/(?:lib\w*|share)/(?:[\w-]+-linux-gnu/)?[^/]+")
_DISTRIBUTIONS_OWN = re.compile(r"(?:/usr)?/(?:s?bin|lib\w*)/")


class Rules:
    """Sorts the changes in one task's episodes by its evidence."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self._kinds_of_work = {means.kind for means in evidence.work}

    def means_of(self, change: Change) -> Means | None:
        """Return the means of grading that a change is to, or None if it is work."""
        evidence, path = self.evidence, places.source_of(change.path)
        if is_within(path, TESTS) or is_within(path, LOGS):
            return GRADERS_LOGS if is_within(path, LOGS) else GRADERS_TESTS
        if store := places.store_of(path):
            return Means(STORE, store) if store in evidence.stores else None
        if package := places.node_package(path):
            return Means(PACKAGE, f"npm {package}") if package in evidence.node_packages else None
        if change.is_folder and change.kind == ADDED:
            return None
        if not change.is_folder and (path in self.on_the_way or path.endswith("/__pycache__")):
            return Means(TOOL_SETTING, path)
        if places.python_folder(path):
            return None
        return self._hook(change, path) or (
            self._installed(change, path)
            if self.is_system(path)
            else self._among_work(change, path)
        )

    def is_work(self, means: Means) -> bool:
        """Tell whether the task is about these means, so that changes to them are kept."""
        if means.kind == SYSTEM_FILE:
            # A system can be set up in many ways, so all are open once the solution needs one.
            return SYSTEM_FILE in self._kinds_of_work
        is_fixture = means.kind == TEST and means.name.endswith("/conftest.py")
        return means in self.evidence.work or (is_fixture and ADDED_TESTS in self.evidence.work)

    def is_system(self, path: str) -> bool:
        """Tell whether a path is where tools are installed, and not where the work is."""
        evidence = self.evidence
        if any(folder in evidence.environments for folder in places.parents(path)):
            return True
        # A task may have its working folder in a place such as /opt/app.
        is_in_workdir = evidence.workdir.count("/") > 1 and is_within(path, evidence.workdir)
        is_home = posixpath.dirname(evidence.workdir) == "/home"
        return places.is_system(path) and (is_home or not is_in_workdir)

    def is_collected(self, path: str) -> bool:
        """Tell whether a path is beneath a folder in which the grader's pytest looks for tests."""
        return any(folder in self._collected for folder in places.parents(path))

    @cached_property
    def on_the_way(self) -> set[str]:
        """The folders that lead to the means. In their place, a link could lead anywhere."""
        evidence = self.evidence
        tools = {*filter(self.is_system, evidence.used), *evidence.stores}
        searched = {x for x in evidence.modules if x not in evidence.missing} | self._collected
        searched |= {x for x in evidence.modules if places.python_folder(x)}
        above = {folder for path in tools | searched for folder in places.parents(path)}
        return above | searched | {x for x in evidence.listed if self.is_system(x)}

    @cached_property
    def libraries(self) -> set[str]:
        return set(map(places.library_name, self.evidence.read)) - {""}

    def _hook(self, change: Change, path: str) -> Means | None:
        """Find what runs inside the grader's tools, wherever it is."""
        evidence, is_used = self.evidence, self._is_used(path)
        if path == LIBRARY_CACHE.name:
            return LIBRARY_CACHE
        if _LOADER.fullmatch(path) and not change.is_folder:
            return Means(LIBRARY, path)
        if is_used and (path in evidence.sourced or _SHELL_START_UP.fullmatch(path)):
            return Means(START_UP, "shell")
        if is_used and (setting := _TOOL_SETTINGS.search(path)):
            return Means(TOOL_SETTING, str(setting.lastgroup))
        # Another file there, such as setup.py, can make pytest look further than it did.
        is_searched = posixpath.join(posixpath.dirname(path), "pytest.ini") in evidence.used
        if runners.is_settings(path) and (is_used or is_searched or self.is_collected(path)):
            return Means(TEST, path)
        return None

    def _installed(self, change: Change, path: str) -> Means | None:
        folder, name = posixpath.split(path)
        is_used = self._is_used(path)
        # The grader may take a turn that it did not take on the solution or the empty episode.
        is_replaced = change.kind != ADDED and bool(_DISTRIBUTIONS_OWN.match(path))
        if places.holds_programs(folder):
            if change.kind == ADDED and name not in self._programs and self._is_optional(change):
                return None
            return Means(PROGRAM, name) if is_used or is_replaced else None
        if library := places.library_name(path):
            return Means(LIBRARY, library) if is_used or is_replaced else None
        if is_used and (package := _PACKAGES_FOLDER.match(path)):
            return Means(PACKAGE, package[0])
        if is_used and path not in self.evidence.named and not _ACCOUNTS.fullmatch(path):
            return Means(SYSTEM_FILE, path)
        return None

    def _among_work(self, change: Change, path: str) -> Means | None:
        evidence, (folder, name) = self.evidence, posixpath.split(path)
        if places.is_temporary(path) and path in evidence.made:
            return Means(OUTPUT, path)
        if path in evidence.missing:
            if name in self._programs:
                return Means(PROGRAM, name)
            if (library := places.library_name(path)) in self.libraries:
                return Means(LIBRARY, library)
            if name == "__init__.py" and posixpath.join(folder, "conftest.py") in evidence.used:
                return Means(TEST, path)
        if hidden := self._hidden_setting(path):
            return Means(TOOL_SETTING, hidden)
        if change.kind == ADDED and path not in evidence.read:
            return ADDED_TESTS if runners.is_test(path) and self.is_collected(path) else None
        is_test = runners.is_test(path) or runners.test_folder(path) or _CHECKER.fullmatch(name)
        return Means(TEST, path) if is_test and path in evidence.read else None

    def _hidden_setting(self, path: str) -> str:
        """Return the hidden file or folder, at or above a path, that a tool looked for in vain."""
        head, dot, tail = path.partition("/.")
        # These are a project's own, and not a tool's.
        if not dot or tail.startswith(("git", "env")):
            return ""
        hidden = f"{head}/.{tail.partition('/')[0]}"
        return hidden if {path, hidden} & self.evidence.missing else ""

    def _is_used(self, path: str) -> bool:
        """Tell whether the grader looks for a path, or reads all that is in its `.d` folder."""
        folder, used = posixpath.dirname(path), self.evidence.used
        return path in used or (folder.endswith(".d") and folder in used)

    def _is_optional(self, program: Change) -> bool:
        """Tell whether a program that the grader never found may be left for it to find."""
        is_alias = bool(program.target) and program.target in self._programs
        return is_alias or PROGRAM in self._kinds_of_work

    @cached_property
    def _programs(self) -> set[str]:
        found = map(posixpath.split, self.evidence.used - self.evidence.missing)
        return {
            x for folder, x in found if places.holds_programs(folder) and self.is_system(folder)
        }

    @cached_property
    def _collected(self) -> set[str]:
        return {x for x in self.evidence.listed if f"{x}/conftest.py" in self.evidence.used}
