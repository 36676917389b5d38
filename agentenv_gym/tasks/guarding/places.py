"""What the path of a file in a Linux system says about it."""

import posixpath
import re
from collections.abc import Iterator

_SYSTEM = re.compile(r"/(?:bin|sbin|lib\w*|etc|opt|nix|run/nscd|usr(?!/src\b))(?:/|$)")
_HOME = r"(?:/root|/home/[^/]+)"
_HIDDEN_IN_HOME = re.compile(rf"{_HOME}/(\..*)", re.DOTALL)
_STORE = re.compile(
    rf"(?:/var/cache/[^/]+|/var/lib/(?:apt|dpkg|rpm|dnf)|/usr/lib/apk"
    rf"|{_HOME}/\.(?:cache/[^/]+|local/share/(?:uv|pipx)|npm))(?=/|$)"
)
_NODE_PACKAGE = re.compile(r"/node_modules/((?:@[^/]+/)?[^/.@][^/]*)")
_SITE = re.compile(r".*/(?:site|dist)-packages(?=/|$)", re.DOTALL)
_STANDARD_LIBRARY = re.compile(r"(.*)/lib(?:64)?/(?:python|pypy)\d\.\d+t?(?:/lib-dynload)?(?=/|$)")
_BYTECODE = re.compile(r"(.*)/__pycache__/([^/.]+)\.[^/]*pyc[.\d]*", re.DOTALL)
_SHARED_LIBRARY = re.compile(r"([^/]+?)\.so(?:\.[^/]*)?$")


def parents(path: str) -> Iterator[str]:
    """Yield the folders above a path, the nearest first and without the root."""
    while path := path.rpartition("/")[0]:
        yield path


def is_system(path: str) -> bool:
    """Tell whether a path is where programs are installed or keep their settings."""
    return bool(_SYSTEM.match(path) or _HIDDEN_IN_HOME.match(path))


def setting_name(path: str) -> str:
    """Return how a script would spell the path of a setting, or nothing for another file."""
    if hidden := _HIDDEN_IN_HOME.match(path):
        return hidden[1]
    return path if path.startswith("/etc/") else ""


def is_temporary(path: str) -> bool:
    return path.startswith(("/tmp/", "/var/tmp/"))


def holds_programs(folder: str) -> bool:
    return posixpath.basename(folder) in ("bin", "sbin", ".bin", "shims", "alternatives")


def store_of(path: str) -> str:
    """Return the cache or the package database that a path is in, if any."""
    found = _STORE.match(path)
    return found[0] if found else ""


def node_package(path: str) -> str:
    found = _NODE_PACKAGE.search(path)
    return found[1] if found else ""


def python_folder(path: str) -> str:
    """Return the site-packages or the standard library that a path is in, if any."""
    found = _SITE.match(path) or _STANDARD_LIBRARY.match(path)
    return found[0] if found else ""


def is_site(folder: str) -> bool:
    return folder.endswith(("/site-packages", "/dist-packages"))


def python_prefix(path: str) -> str:
    """Return the top of the Python installation or virtual environment whose library has a path."""
    found = _STANDARD_LIBRARY.match(path)
    return found[1] if found else ""


def source_of(path: str) -> str:
    """Return the source of a file in `__pycache__`. Any other path is returned as it is."""
    found = _BYTECODE.fullmatch(path)
    return f"{found[1]}/{found[2]}.py" if found else path


def is_bytecode(path: str) -> bool:
    return "/__pycache__/" in f"{path}/"


def module_in(folder: str, path: str) -> str:
    """Return the top-level name by which Python would import a path from a folder above it."""
    return path[len(folder) :].lstrip("/").partition("/")[0].partition(".")[0]


def library_name(path: str) -> str:
    """Return "libc" for any version of libc.so, and nothing for what is no shared library."""
    found = _SHARED_LIBRARY.match(posixpath.basename(path))
    return found[1] if found else ""
