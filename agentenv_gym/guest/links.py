"""Following the symbolic links in paths."""

import os
import stat

_MAX_LINKS = 40


class Resolver:
    """Follows the links in paths, as the kernel does, and remembers each step."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[str, bool, tuple[str, ...]]] = {"/": ("/", True, ())}

    def resolve(self, path: str, depth: int = 0) -> tuple[str, bool, tuple[str, ...]]:
        """Return the real path, whether it exists, and the links that are on the way to it."""
        if path not in self._known:
            self._known[path] = self._follow(path, depth)
        return self._known[path]

    def _follow(self, path: str, depth: int) -> tuple[str, bool, tuple[str, ...]]:
        parent, _, name = path.rpartition("/")
        folder, exists, links = self.resolve(parent or "/", depth)
        if not exists:
            return os.path.join(folder, name) if name.strip(".") else folder, False, links
        real = os.path.normpath(os.path.join(folder, name))
        # These lead to other things for each process, so they count as missing.
        if real in ("/dev", "/proc", "/sys"):
            return real, False, links
        try:
            if not stat.S_ISLNK(os.lstat(real).st_mode) or depth > _MAX_LINKS:
                return real, True, links
            target, exists, more = self.resolve(os.path.join(folder, os.readlink(real)), depth + 1)
        except OSError:
            return real, False, links
        return target, exists, (*links, real, *more)
