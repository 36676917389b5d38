"""Finding the first instructions that a Dockerfile has in common with others.

Each build leaves a note in the store for each of its prefixes. One that finds another build's note
marks the longest such prefix as shared. A shared prefix is built by itself, in a VM that sees only
its instructions and files, so that no Dockerfile can spoil what others get. BuildKit's own cache
then decides what a whole Dockerfile can use of it, so a wrong guess here only costs time.
"""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from agentenv_gym.builds import instructions
from agentenv_gym.builds.instructions import Instruction
from agentenv_gym.builds.source import Source
from agentenv_gym.host.threads import in_parallel
from agentenv_gym.images.catalog import PREFIXES
from agentenv_gym.storage.local.cache import fingerprint
from agentenv_gym.storage.stores.interface import Store

_SHARED = b"shared"
_MAX_PREFIXES = 100


@dataclass(frozen=True)
class Prefix:
    """A Dockerfile up to one of its RUN instructions, with the files that it has copied so far."""

    text: str
    files: frozenset[Path]
    digest: str


def shared(store: Store, source: Source) -> list[Prefix]:
    """Announce a build, and return those of its prefixes that others have too, shortest first."""
    prefixes = list(_prefixes(source))[:_MAX_PREFIXES]
    own = source.digest({}).encode()
    before = in_parallel(lambda prefix: store.get(PREFIXES + prefix.digest), prefixes)
    notes = [note or own for note in before]
    if seen := [number for number, note in enumerate(notes) if note != own]:
        notes[seen[-1]] = _SHARED
    changed = [(x, new) for x, new, old in zip(prefixes, notes, before, strict=True) if new != old]
    in_parallel(lambda each: store.put(PREFIXES + each[0].digest, io.BytesIO(each[1])), changed)
    return [prefix for prefix, note in zip(prefixes, notes, strict=True) if note == _SHARED]


def _prefixes(source: Source) -> Iterator[Prefix]:
    text, found = instructions.split(source.text)
    files = {source.ignore_file} if source.ignore_file else set()
    digest = fingerprint([text, sorted(source.args.items()), source.describe(files)])
    for instruction in found:
        if (copied := _files_of(instruction, source.context)) is None:
            return
        own = instruction.head + instruction.documents
        text, files = text + own, files | copied
        digest = fingerprint([digest, own, source.describe(copied)])
        if instruction.keyword == "RUN":
            yield Prefix(text, frozenset(files), digest)


def _files_of(instruction: Instruction, context: Path) -> set[Path] | None:
    """Return what an instruction reads of the context, or None if that is not plain to see."""
    if instruction.keyword == "RUN":
        mounts = (flag for flag in instruction.flags if flag.startswith("--mount"))
        return set() if all(re.search(r"from=|type=(?!bind)", x) for x in mounts) else None
    if instruction.keyword not in ("ADD", "COPY") or instruction.flag("from"):
        return set()
    try:
        patterns = list(map(str, json.loads(" ".join(instruction.arguments))))
    except (TypeError, ValueError):
        patterns = instruction.arguments
    files = set()
    for pattern in (x.lstrip("/") for x in patterns[:-1] if not re.match(r"<<|\w+://", x)):
        if re.search(r"[$\"'\\\0]|\.\.|\*\*", pattern) or Path(pattern) == Path():
            return None
        for path in context.glob(pattern):
            if path.resolve() != path:
                return None
            parents = (parent for parent in path.parents if context in parent.parents)
            files |= {path, *parents, *path.rglob("*")}
    return files
