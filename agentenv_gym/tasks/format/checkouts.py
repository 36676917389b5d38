"""Suites in git repositories, written `URL[@REF][#FOLDER]`, and checked out once for each commit.

suites/<commit>/<repository>/     the files
suites/<commit>/.gaps.json        the paths that the checkout lacks, and why
suites/refs/<hash>                the commit that a ref meant when it was last asked for
"""

import functools
import json
import logging
import os
import posixpath
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from agentenv_gym.errors import HostError, InvalidTask, host_errors
from agentenv_gym.host import programs, progress, waiting
from agentenv_gym.storage.local.cache import SUITES, Cache, fingerprint

logger = logging.getLogger(__name__)

_ADDRESS = re.compile(
    r"""(?:git\+)?
    (?P<url> (?: (?:https?|ssh|git|file)://[^/]*/ | \w[\w.-]*@\w[\w.-]*: ) [^@\#]+ )
    (?: @ (?P<ref>[^\#]*) )?
    (?: \# (?:subdirectory=)? (?P<folder>.*) )?""",
    re.VERBOSE,
)
# What a browser shows for a folder on GitHub, GitLab or Hugging Face.
_PAGE = re.compile(r"(https?://[^/]+/[^/]+/.+?)(?:/-)?/tree/([^/]+)/?(.*)")
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_GAPS = ".gaps.json"
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_LINK_MODE, _SUBMODULE_MODE = "120000", "160000"
# The user's own configuration must not change the files, and a silent server must not hang us.
_OPTIONS = (
    "core.autocrlf=false",
    "core.symlinks=true",
    "core.hooksPath=/dev/null",
    "http.lowSpeedLimit=1",
    "http.lowSpeedTime=60",
)


@dataclass(frozen=True)
class GitLocation:
    """A folder in a git repository. Its text leaves out any login that the URL holds."""

    url: str = field(repr=False)
    ref: str
    folder: str

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Return None if the text is no git URL."""
        if not (found := _ADDRESS.fullmatch(text)):
            return None
        url, ref, folder = found["url"], found["ref"] or "HEAD", found["folder"] or ""
        if page := _PAGE.fullmatch(text):
            url, ref, folder = page.groups()
        location = cls(url.rstrip("/"), ref, posixpath.normpath(folder.strip("/")))
        if location.folder.split("/")[0] == ".." or ref.startswith("-") or "\0" in text:
            raise InvalidTask(f"{location} has a ref or a folder that no repository can have")
        return location

    def __str__(self) -> str:
        url = _LOGIN.sub("", self.url) if self.url.startswith("http") else self.url
        return f"{url}@{self.ref}#{self.folder}".removesuffix("#.")

    def pinned(self, cache: Cache) -> Self:
        """Return the location with the commit that its ref means now, or meant last time."""
        if _COMMIT.fullmatch(self.ref):
            return self
        note = cache.root / SUITES / "refs" / fingerprint([self.url, self.ref])
        with host_errors(f"write to the cache {cache.root}"):
            try:
                commit = self._ask_for_commit(cache)
            except HostError as error:
                if not note.exists():
                    raise InvalidTask(str(error)) from None
                logger.warning("Using the commit that %s meant last time: %s", self, error)
                return replace(self, ref=note.read_text())
            note.parent.mkdir(parents=True, exist_ok=True)
            with cache.temporary_folder() as work:
                (work / "note").write_text(commit)
                (work / "note").replace(note)
        return replace(self, ref=commit)

    def check_out(self, cache: Cache) -> Path:
        """Return the folder of a pinned location, fetching the commit if the cache lacks it."""
        root = self._root(cache)
        folder = root / self.folder
        if not (folder.is_dir() and folder.resolve().is_relative_to(root.resolve())):
            top = ", ".join(sorted(x.name for x in root.iterdir() if x.is_dir())[:20])
            raise InvalidTask(f"{self} is not a folder. The repository has: {top}")
        return folder

    def beneath(self, path: Path) -> Self:
        return replace(self, folder=posixpath.normpath(f"{self.folder}/{path}"))

    def check_whole(self, cache: Cache) -> None:
        """Raise `InvalidTask` if a file of the folder is not in the checkout."""
        for path, reason in _gaps_in(self._root(cache).parent).items():
            if self.folder == "." or path.startswith(f"{self.folder}/"):
                raise InvalidTask(f"{replace(self, folder=path)} {reason}")

    def _root(self, cache: Cache) -> Path:
        entry = cache.build_once(cache.root / SUITES / self.ref, lambda to: self._fetch(cache, to))
        return next(path for path in entry.iterdir() if path.name != _GAPS)

    def _ask_for_commit(self, cache: Cache) -> str:
        listed = self._git("ls-remote", "--", self.url, self.ref, f"{self.ref}^{{}}")
        commits = {name: commit for commit, name in map(str.split, listed.splitlines())}
        for name in self.ref, f"refs/tags/{self.ref}", f"refs/heads/{self.ref}":
            if commit := commits.get(f"{name}^{{}}") or commits.get(name):
                return commit
        if re.fullmatch(r"[0-9a-f]{7,}", self.ref):
            with cache.temporary_folder() as work:
                self._git("clone", "--quiet", "--bare", "--filter=tree:0", "--", self.url, work)
                for commit in self._git(f"--git-dir={work}", "rev-list", "--all").split():
                    if commit.startswith(self.ref):
                        return commit
        raise InvalidTask(f"{self}: the repository has no branch, tag or commit {self.ref!r}")

    def _fetch(self, cache: Cache, entry: Path) -> None:
        # A task at the top of a repository takes its id from this name.
        root = entry / (re.split("[/:]", self.url)[-1].removesuffix(".git").lstrip(".") or "tasks")
        root.mkdir()
        with progress.working(f"Fetching {self}"), cache.temporary_folder() as work:
            git = functools.partial(self._git, "-C", root, f"--git-dir={work}", "--work-tree=.")
            git("init", "--quiet")
            git("remote", "add", "--", "origin", self.url)
            try:
                git("fetch", "--quiet", "--depth=1", "origin", self.ref)
            except HostError:
                # Not every server hands out a single commit.
                git("fetch", "--quiet", "--tags", "origin")
            git("checkout", "--quiet", "--detach", self.ref)
            staged = git("ls-files", "-z", "--stage")
            in_lfs = git("ls-files", "-z", "--", ":(attr:filter=lfs)")
        (entry / _GAPS).write_text(json.dumps(dict(_find_gaps(root, staged, in_lfs))))

    def _git(self, *arguments: str | Path) -> str:
        options = [word for option in _OPTIONS for word in ("-c", option)]
        variables = {k: v for k, v in os.environ.items() if k != "GIT_INDEX_FILE"}
        with waiting.reported(f"git to fetch {self}", after=300):
            done = subprocess.run(
                [programs.require("git", f"fetch {self}"), *options, *arguments],
                env=variables | {"GIT_TERMINAL_PROMPT": "0"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                check=False,
            )
        if done.returncode:
            said = _LOGIN.sub("", done.stderr.decode(errors="replace").strip()[-1000:])
            raise HostError(f"cannot fetch {self}: {said}")
        return os.fsdecode(done.stdout)


def _find_gaps(root: Path, staged: str, in_lfs: str) -> Iterator[tuple[str, str]]:
    """Yield each path that the checkout lacks or that must not be read, with the reason."""
    for row in staged.split("\0")[:-1]:
        mode, path = row.partition(" ")[0], row.partition("\t")[2]
        if mode == _SUBMODULE_MODE:
            yield path, "is a submodule. Clone the repository with its submodules, and load that."
        elif mode == _LINK_MODE and not _is_harmless_link(root, path):
            yield path, "is a link that leads out of the repository"
    for path in in_lfs.split("\0")[:-1]:
        if not (root / path).is_symlink() and (root / path).is_file():
            with (root / path).open("rb") as file:
                if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                    yield (
                        path,
                        "is kept in Git LFS. Clone the repository with git-lfs, and load that.",
                    )


def _is_harmless_link(root: Path, path: str) -> bool:
    """Tell whether a link stays in the checkout, and so cannot make a task read a host's file."""
    return Path(os.path.realpath(root / path)).is_relative_to(root.resolve())


@functools.cache
def _gaps_in(entry: Path) -> dict[str, str]:
    gaps: dict[str, str] = json.loads((entry / _GAPS).read_text())
    return gaps
