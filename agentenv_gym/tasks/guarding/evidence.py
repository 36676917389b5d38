"""What a task's grader uses, as it was seen on the task's solution and on its empty episode."""

import posixpath
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from agentenv_gym.guest.constants import ADDED, IMPORTED, LISTED, LOOKED_UP
from agentenv_gym.host.text import encodable
from agentenv_gym.sandbox.vm.client.inspection import Change, Use
from agentenv_gym.storage.manifests.record import Record
from agentenv_gym.tasks.config import LOGS, TESTS, is_within
from agentenv_gym.tasks.guarding import places

GUARDS = "guards/"
"""Where a store keeps these records."""

_SOURCED = re.compile(r"(?:^|[\s;&|(])(?:source|\.)\s+[\"']?(/[\w./-]+)", re.MULTILINE)
_NEVER_RECORDED = ("/dev", "/proc", "/sys", TESTS, LOGS)


class Means(NamedTuple):
    """One part of the means of grading, such as a program. It is undone or kept as a whole."""

    kind: str
    name: str


class Evidence(Record, frozen=True):
    """What tells the means of grading from the work in one task. All paths are real ones."""

    workdir: str
    used: frozenset[str]
    """What the grader used or looked for, outside of packages and caches."""
    read: frozenset[str]
    """Of those, the files that it opened or ran."""
    missing: frozenset[str]
    """Of those, what it never found, not even after the solution."""
    listed: frozenset[str]
    """Of those, the folders that it listed."""
    named: frozenset[str]
    """Of those, the settings that the tests spell out, and so are about."""
    sourced: frozenset[str]
    """The files that it runs inside its own shell."""
    made: dict[str, str]
    """The `identity` of each file that it installed or left as a temporary file."""
    stores: frozenset[str]
    """The caches and package databases that it used."""
    node_packages: frozenset[str]
    environments: frozenset[str]
    """The tops of the Python installations that it ran, unless the solution had made them."""
    modules: dict[str, frozenset[str]]
    """For each folder on its Python's path, the names that could be imported from there."""
    work: frozenset[Means] = frozenset()
    """The means that the solution has to change, which in this task are therefore work."""


@dataclass(frozen=True)
class TracedGrading:
    """One run of a task's grader.

    Attributes:
        found: The changes that it found when it began.
        made: The `identity` of each file that it added.
    """

    found: Sequence[Change]
    uses: Sequence[Use]
    made: Mapping[str, str]


def identity(change: Change, digest: str) -> str:
    """Return a text that two files share only if they are the same."""
    return f"{change.mode:o} {change.size} {change.target or digest[:32]}"


def gather(
    runs: Sequence[TracedGrading], workdir: str, tests: str, variables: Mapping[str, str]
) -> Evidence:
    """Sum up the runs, of which the solution's is the last. `tests` is the text of the tests."""
    uses = [
        x for run in runs for x in run.uses if x.how != IMPORTED and x.name == encodable(x.name)
    ]
    own = {x.path for x in runs[-1].found if x.kind == ADDED and not places.is_system(x.path)}
    recorded = [x._replace(name=places.source_of(x.name)) for x in uses if _is_recorded(x.name)]
    used, found = {x.name for x in recorded}, {x.name for x in recorded if x.exists}
    modules = _modules_by_folder(runs, set(re.findall(r"\w+", tests)))
    modules = {x: names for x, names in modules.items() if places.python_prefix(x) not in own}
    prefixes = {places.python_prefix(x.name) for x in uses if x.exists}
    return Evidence(
        workdir=workdir,
        used=frozenset(used),
        read=frozenset(x.name for x in recorded if x.exists and x.how not in (LOOKED_UP, LISTED)),
        missing=frozenset(used - found - {x.path for x in runs[-1].found}),
        listed=frozenset(x.name for x in recorded if x.exists and x.how == LISTED),
        named=frozenset(x for x in used if (name := places.setting_name(x)) and name in tests),
        sourced=frozenset([*_SOURCED.findall(tests), variables.get("BASH_ENV", "")]),
        made={x: made for run in runs for x, made in run.made.items() if x == encodable(x)},
        stores=frozenset(places.store_of(x.name) for x in uses) - {""},
        node_packages=frozenset(places.node_package(x.name) for x in uses) - {""},
        environments=frozenset(prefixes - own - {"", "/usr", "/usr/local", workdir}),
        modules=modules,
    )


def _is_recorded(path: str) -> bool:
    is_in_package = places.python_folder(path) not in ("", path) or places.node_package(path)
    is_elsewhere = any(is_within(path, top) for top in _NEVER_RECORDED)
    return not (is_in_package or is_elsewhere or places.store_of(path))


def _modules_by_folder(runs: Sequence[TracedGrading], words: set[str]) -> dict[str, frozenset[str]]:
    """Pair the folders on each Python process's path with the names that it imported."""
    threads = defaultdict(list)
    for number, run in enumerate(runs):
        for use in run.uses:
            threads[number, use.thread].append(use)
    sources = {x.name for run in runs for x in run.uses if x.exists and x.name.endswith(".py")}
    work = [x for x in sources if not (places.python_folder(x) or is_within(x, TESTS))]
    # An import that failed is the policy's to supply, if the work has that name or the tests do.
    names_of_work = words | {part.removesuffix(".py") for x in work for part in x.split("/")}
    modules: dict[str, set[str]] = defaultdict(set)
    for uses in threads.values():
        if names := set(_loaded_modules(uses)):
            names |= {x.name for x in uses if x.how == IMPORTED} - names_of_work
            # A test that fails has its runner import more than was seen.
            is_runner = bool(names & {"_pytest", "unittest"})
            unseen = sys.stdlib_module_names - names_of_work if is_runner else frozenset()
            for folder in _import_path(uses):
                modules[folder] |= names if places.python_folder(folder) else names | unseen
    return {folder: frozenset(names) for folder, names in modules.items()}


def _loaded_modules(uses: Iterable[Use]) -> Iterable[str]:
    for use in uses:
        if use.exists and use.name.endswith((".py", ".pyc", ".so")):
            path = places.source_of(use.name)
            if folder := places.python_folder(path):
                yield places.module_in(folder, path)
            elif is_within(path, TESTS):
                yield from posixpath.splitext(path)[0].split("/")[2:]


def _import_path(uses: Sequence[Use]) -> Iterable[str]:
    """Yield what may be on a process's `sys.path`: folders that it listed or did not find."""
    # Only an import looks for this name, and only inside what may be a package.
    packages = {posixpath.dirname(x.name) for x in uses if x.name.endswith("/__init__.so")}
    for _, how, path, exists in uses:
        if how == IMPORTED or path in packages or path != encodable(path):
            continue
        is_installation = places.python_folder(path) == path
        is_folder = how == LISTED if exists else _may_be_a_folder(how, path)
        if _is_recorded(path) and (is_installation or is_folder):
            yield path


def _may_be_a_folder(how: str, path: str) -> bool:
    is_plain = posixpath.splitext(path)[1] in ("", ".zip", ".egg")
    return how == LOOKED_UP and is_plain and not places.holds_programs(posixpath.dirname(path))
