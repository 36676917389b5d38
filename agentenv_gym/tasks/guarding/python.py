"""Telling whether a change is to what the grader's Python imports, or runs as it starts."""

import csv
import posixpath
import re
import sys
from collections.abc import Callable, Iterator, Sequence

from agentenv_gym.guest.constants import ADDED, DELETED
from agentenv_gym.sandbox.vm.client.inspection import Change
from agentenv_gym.tasks.guarding import places
from agentenv_gym.tasks.guarding.evidence import Means
from agentenv_gym.tasks.guarding.means import PACKAGE, START_UP, TEST, Rules

Read = Callable[[Change], bytes | None]
"""Returns a file's contents, or None if they are unknown. For a deleted file, the old ones."""

_CUSTOMIZE = frozenset(["sitecustomize", "usercustomize"])
_METADATA = (".dist-info", "egg-info")
_PLUG_INS = re.compile(rb"pytest11|pygments\.|nose2?\.|hypothesis|keyring\.|\[\s*tox")
_EDITABLE = re.compile(rb"import (__editable___\w+); \1\.install\(\)\s*")
_MAPPED_FOLDER = re.compile(r"'\w+': '(/[^'\\\n]*)/[^'/]*'")
_END_OF_ZIP = b"PK\x05\x06"


class Imports:
    """Sorts one episode's changes by how they would affect the grader's Python.

    Attributes:
        installed: The size of each file of the packages that were installed, as they state it.
        rewrites: What to put in place of some files that are means.
    """

    def __init__(self, rules: Rules, changes: Sequence[Change], read: Read) -> None:
        self._rules, self._read = rules, read
        self._by_path = {change.path: change for change in changes}
        self._modules = {x: names | _CUSTOMIZE for x, names in rules.evidence.modules.items()}
        self._owners: dict[str, Means] = {}
        self._harmless: set[str] = set()
        self.installed: dict[str, int] = {}
        self.rewrites: dict[str, bytes] = {}
        for change in changes:
            if change.is_file and change.path.endswith(".dist-info/RECORD"):
                self._note_distribution(change)
            elif change.is_file and change.kind == ADDED and self._is_pth(change.path):
                self._note_pth(change)

    def means_of(self, change: Change) -> Means | None:
        path = places.source_of(change.path)
        if path in self._owners:
            return self._owners[path]
        if self._is_pth(path):
            return None if path in self._harmless else Means(START_UP, path)
        if not change.is_folder and path in self._modules and self._is_searchable(change):
            return Means(START_UP, path)
        if folder := places.python_folder(path):
            return self._in_installation(change, folder, path) if folder in self._modules else None
        found = (self._on_the_path(change, x, path) for x in self._folders_above(path))
        return next(filter(None, found), None)

    def assume_the_worst(self) -> None:
        """Stop trusting what files held when they were read."""
        self._read, self._harmless = lambda change: None, set()

    def may_hold_means(self, folder: str) -> bool:
        """Tell whether Python could import from a folder, whatever is in it."""
        parent, name = posixpath.split(folder)
        is_imported = name in self._modules.get(parent, ()) or name.lower().endswith(_METADATA)
        return is_imported or folder in self._modules

    def _in_installation(self, change: Change, folder: str, path: str) -> Means | None:
        top = path[len(folder) + 1 :].partition("/")[0]
        name = top.partition("-")[0].lower() if top.endswith(_METADATA) else top.partition(".")[0]
        if owner := self._owners.get(f"{folder}/{top}"):
            return owner
        if name in self._modules[folder]:
            return Means(START_UP if name in _CUSTOMIZE else PACKAGE, name)
        if places.is_site(folder):
            return self._plug_in(change, folder)
        # The standard library imports much of itself only when it needs to.
        is_replaced = change.kind != ADDED or change.path != path
        return Means(PACKAGE, name) if name and is_replaced else None

    def _on_the_path(self, change: Change, folder: str, path: str) -> Means | None:
        """Find an addition to a folder of the work that would be imported in a tool's place."""
        if change.kind != ADDED or change.is_folder:
            return self._plug_in(change, folder)
        name, names = places.module_in(folder, path), path[len(folder) :].strip("/").split("/")
        is_code = path.endswith((".py", ".pyc", ".so")) or not change.is_file
        # A folder without __init__ is imported only if no other place has that name.
        is_found = len(names) == 1 or names[1].startswith("__init__.")
        is_found = is_found or name not in sys.stdlib_module_names
        if name in self._modules[folder] and is_code and is_found:
            return Means(START_UP if name in _CUSTOMIZE else PACKAGE, name)
        return self._plug_in(change, folder)

    def _plug_in(self, change: Change, folder: str) -> Means | None:
        top, *rest = change.path[len(folder) :].strip("/").split("/")
        if change.is_folder or not top.lower().endswith(_METADATA):
            return None
        if rest not in ([], ["entry_points.txt"]) or (change.is_file and not rest):
            return None
        text = self._read(change) if change.is_file else None
        return Means(TEST, f"plug-in {top}") if text is None or _PLUG_INS.search(text) else None

    def _folders_above(self, path: str) -> Iterator[str]:
        return (x for x in (*places.parents(path), "/") if x in self._modules)

    def _is_pth(self, path: str) -> bool:
        folder = posixpath.dirname(path)
        return path.endswith(".pth") and places.is_site(folder) and folder in self._modules

    def _is_searchable(self, change: Change) -> bool:
        """Tell whether something other than a folder could serve as an entry of `sys.path`."""
        if change.kind != ADDED or change.path not in self._rules.evidence.missing:
            return False
        data = self._read(change) if change.is_file else None
        return data is None or _END_OF_ZIP in data

    def _note_distribution(self, record: Change) -> None:
        """Tie a package's files together. Half a package would look installed, and be broken."""
        metadata = posixpath.dirname(record.path)
        site, lines = posixpath.dirname(metadata), (self._read(record) or b"").decode("latin-1")
        if site not in self._modules:
            return
        rows = csv.reader(x for x in lines.replace("\0", "").splitlines() if len(x) < 10_000)
        try:
            sizes = {posixpath.normpath(f"{site}/{x[0]}"): x[2] for x in rows if len(x) == 3}
        except csv.Error:
            return
        if record.kind != DELETED:
            self.installed |= {
                x: int(size) for x, size in sizes.items() if re.match(r"\d{1,18}$", size)
            }
            self.installed[record.path] = record.size
        sources = {places.source_of(x) for x in sizes}
        inside = {x for x in sources if x.startswith(f"{site}/")}
        scripts = {x for x in sources - inside if places.holds_programs(posixpath.dirname(x))}
        names = {places.module_in(site, x) for x in inside} & self._modules[site]
        names = names or {posixpath.basename(x) for x in scripts & self._rules.evidence.read}
        if names:
            owner = Means(PACKAGE, min(names, key=lambda name: (name.startswith("_"), name)))
            tops = {f"{site}/{x[len(site) + 1 :].partition('/')[0]}" for x in inside}
            self._owners |= dict.fromkeys({metadata, *tops, *scripts}, owner)

    def _note_pth(self, change: Change) -> None:
        """Let a file stay that only puts the work on the path, as `pip install -e` does."""
        site, data = posixpath.dirname(change.path), self._read(change)
        if data is None:
            return
        lines = [x.strip() for x in data.decode(errors="replace").splitlines()]
        folders = [posixpath.normpath(x) for x in lines if x and not x.startswith("#")]
        if editable := _EDITABLE.fullmatch(data):
            # Its finder is code that the policy could have written. Plain folders do the same job.
            finder = self._by_path.get(f"{site}/{editable[1].decode()}.py")
            code = (finder and self._read(finder)) or b""
            folders = _MAPPED_FOLDER.findall(
                code.decode(errors="replace").partition("NAMESPACES")[0]
            )
        if not all(map(self._is_folder_of_work, folders)):
            return
        for folder in folders:
            self._modules[folder] = self._modules.get(folder, frozenset()) | self._modules[site]
        if editable:
            self.rewrites[change.path] = "".join(f"{x}\n" for x in folders).encode()
        else:
            self._harmless.add(change.path)

    def _is_folder_of_work(self, path: str) -> bool:
        """Tell whether all that is imported from a path would show as changes beneath it."""
        on_the_way = filter(None, map(self._by_path.get, (path, *places.parents(path))))
        is_plain = bool(re.match(r"/(?!/|dev|proc|sys|var|run|bin|sbin|lib)", path))
        return is_plain and all(change.is_folder for change in on_the_way)
