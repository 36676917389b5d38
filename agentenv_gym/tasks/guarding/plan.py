"""Deciding what to undo in one episode, and whether its processes have tampered since."""

import stat
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from agentenv_gym.errors import LimitExceeded, SandboxOSError
from agentenv_gym.guest.constants import ADDED, CHANGED, DELETED
from agentenv_gym.sandbox.vm.client import GuestClient
from agentenv_gym.sandbox.vm.client.inspection import Change, ChangeKind, Write
from agentenv_gym.tasks import runners
from agentenv_gym.tasks.guarding import means as kinds
from agentenv_gym.tasks.guarding import places
from agentenv_gym.tasks.guarding.evidence import Means, identity
from agentenv_gym.tasks.guarding.means import Rules
from agentenv_gym.tasks.guarding.python import Imports

_PASSWD = "/etc/passwd"
_UNKNOWN_KINDS: tuple[ChangeKind, ...] = (ADDED, CHANGED)


class Plan:
    """An episode's changes, sorted into those to the means of grading and the rest.

    Attributes:
        undone: The changes to undo, by the means that they are to.
        rewrites: Files among those that get new contents, with the part that is work.
    """

    def __init__(self, rules: Rules, guest: GuestClient, user: str) -> None:
        """`user` is the grader's."""
        self._rules, self._guest, self._user = rules, guest, user
        self.changes = guest.inspector.changes()
        self._imports = Imports(rules, self.changes, self._read)
        self.rewrites = dict(self._imports.rewrites)
        self.undone: dict[Means, list[Change]] = defaultdict(list)
        replaced: dict[str, Means] = {}
        for change in self.changes:
            # What was in a folder comes back with it, if a link or a file had taken its place.
            inherited = (replaced[x] for x in places.parents(change.path) if x in replaced)
            means = next(inherited, None) if replaced else None
            means = means or self._by_contents(change) or self._by_path(change)
            if means and not rules.is_work(means):
                self.undone[means].append(change)
                if change.kind == CHANGED and not change.is_folder:
                    replaced[change.path] = means
        self._keep_the_genuine()

    def report(self) -> Iterable[str]:
        """Yield the paths that are undone, without those that honest work is known to change."""
        installed = self._imports.installed
        for means, changes in self.undone.items():
            if means.kind == kinds.STORE or means == kinds.ADDED_TESTS:
                continue
            is_upgrade = any(x.path in installed for x in changes)
            for change in changes:
                is_installers = is_upgrade and (
                    change.kind == DELETED or installed.get(change.path) == change.size
                )
                if not (is_installers or is_leftover(change)):
                    yield change.path

    def tampering(self, writes: Iterable[Write]) -> dict[str, Means]:
        """Return the means that the policy's processes have changed during the tests, by path."""
        # What such a file held when the grader read it is unknown.
        self._imports.assume_the_worst()
        found = {write.path: means for write in writes if (means := self._written(write))}
        return {path: means for path, means in found.items() if not self._rules.is_work(means)}

    def _by_path(self, change: Change) -> Means | None:
        return self._imports.means_of(change) or self._rules.means_of(change)

    def _by_contents(self, change: Change) -> Means | None:
        """Find the means in a file that holds work as well."""
        path = change.path
        has_sections = runners.has_test_sections(path) and path in self._rules.evidence.used
        if path != _PASSWD and not (has_sections and not self._rules.is_system(path)):
            return None
        old = b"" if change.kind == ADDED else self._read(change._replace(kind=DELETED))
        new = b"" if change.kind == DELETED else self._read(change) if change.is_file else None
        means = Means(kinds.TEST if has_sections else kinds.TOOL_SETTING, path)
        if old is None or new is None:
            return means
        if not has_sections:
            users = {"0", "nobody", self._user.partition(":")[0]}
            return means if any(_account(old, x) != _account(new, x) for x in users) else None
        mended = runners.with_original_test_sections(path, old, new)
        if mended is not None and change.kind != DELETED:
            self.rewrites[path] = mended
        return None if mended == new else means

    def _written(self, write: Write) -> Means | None:
        rules, path = self._rules, write.path
        if write.is_folder:
            is_near = path == "/" or path in rules.on_the_way or rules.is_collected(path)
            is_near = is_near or rules.is_system(path) or self._imports.may_hold_means(path)
            return Means(kinds.OUTPUT, path) if is_near else None
        if not path.startswith("/"):
            return Means(kinds.TEST, path) if runners.is_settings(path) else None
        if write.is_taken_over and (places.is_temporary(path) or rules.is_system(path)):
            return Means(kinds.OUTPUT, "the files that the grader makes")
        if path == _PASSWD or (runners.has_test_sections(path) and path in rules.evidence.used):
            return Means(kinds.TOOL_SETTING, path)
        found = (self._by_path(Change(path, kind, stat.S_IFLNK)) for kind in _UNKNOWN_KINDS)
        means = next(filter(None, found), None)
        if means and places.is_bytecode(path) and not places.python_folder(path):
            # A service in Python writes these itself, whenever it imports something new.
            return means if means.kind == kinds.TEST else None
        # The grader has folders of its own at these two paths.
        return None if means in (kinds.GRADERS_LOGS, kinds.GRADERS_TESTS) else means

    def _keep_the_genuine(self) -> None:
        """Keep whatever is, bit for bit, what the grader would install itself."""
        made = self._rules.evidence.made
        candidates = {
            means: files
            for means, changes in self.undone.items()
            if (files := [x for x in changes if not is_leftover(x)])
            and means.kind != kinds.OUTPUT
            and all(made.get(x.path, "").startswith(identity(x, "")) for x in files)
            and all(x.kind != DELETED for x in files)
        }
        digests = self._guest.inspector.digests([x for each in candidates.values() for x in each])
        for means, files in candidates.items():
            if all(made[x.path] == identity(x, digests.get(x.path, "")) for x in files):
                self.undone[means] = [x for x in self.undone[means] if places.is_bytecode(x.path)]

    def _read(self, change: Change) -> bytes | None:
        with suppress(LimitExceeded, SandboxOSError):
            if change.kind == DELETED:
                return self._guest.inspector.original(change.path, runners.MAX_SETTINGS_BYTES)
            return self._guest.read_file(change.path, runners.MAX_SETTINGS_BYTES)
        return None


def is_leftover(change: Change) -> bool:
    """Tell whether a change is a folder, or bytecode such as any run of Python leaves."""
    return change.is_folder or places.is_bytecode(change.path)


def _account(passwd: bytes, user: str) -> Sequence[str]:
    """Return the ids and the home that a user's name or number stands for."""
    rows = (line.split(":") for line in passwd.decode(errors="replace").splitlines())
    return next(([*x[2:4], *x[5:6]] for x in rows if user in (x[0], *x[2:3])), [])
