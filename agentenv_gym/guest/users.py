"""Docker's `user[:group]`, looked up in the container's own account files."""

import errno
from dataclasses import dataclass

from .files import read_file

_MAX_TABLE_BYTES = 1 << 20


@dataclass(frozen=True)
class User:
    uid: int
    gid: int
    groups: list[int]
    home: str


def find_user(spec: str) -> User:
    """Resolve names or numbers. A number needs no entry in the files."""
    name, _, group = spec.partition(":")
    groups = [row for row in _table("/etc/group", 4) if _is_id(row[2])]
    for login, _, uid, gid, _, home, _ in _table("/etc/passwd", 7):
        if name in (login, uid) and _is_id(uid) and _is_id(gid):
            extra = [int(row[2]) for row in groups if login in row[3].split(",")]
            user = User(int(uid), int(gid), extra, home)
            break
    else:
        if not _is_id(name):
            raise OSError(errno.EINVAL, f"there is no user {name!r}")
        user = User(int(name), 0, [], "/")
    if not group:
        return user
    number = next((row[2] for row in groups if row[0] == group), group)
    if not _is_id(number):
        raise OSError(errno.EINVAL, f"there is no group {group!r}")
    return User(user.uid, int(number), [], user.home)


def _table(path: str, columns: int) -> list[list[str]]:
    try:
        text = read_file(path, 0, _MAX_TABLE_BYTES).data.decode(errors="replace")
    except OSError:
        return []
    rows = (line.split(":") for line in text.replace("\0", "").splitlines())
    return [row for row in rows if len(row) == columns]


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 11 and int(text) < 2**32 - 1
