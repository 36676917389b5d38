"""The files from which test runners take their tests, settings and plug-ins."""

import configparser
import io
import json
import posixpath
import re
from collections.abc import Callable, Sequence
from typing import Any

import tomli
import tomli_w

_SETTINGS = re.compile(
    r"conftest\.py|\.?pytest\.(?:ini|toml)|tox\.ini|noxfile\.py|\.coveragerc|uv\.toml|\.rspec"
    r"|(?:jest|vitest|playwright|karma|babel)\.(?:config|conf|setup|workspace)\.\w+"
    r"|\.mocharc\.\w+|phpunit\.xml(?:\.dist)?"
)
_TEST = re.compile(r"test(?:s|_.*)?\.py|.*_(?:test|spec)\.\w+|.*\.(?:test|spec)\.\w+|.*\.bats")
_TEST_FOLDER = re.compile(r"(?:^|/)(?:tests?|testing|__tests__|specs?)(?=/)")

_Keys = Sequence[Sequence[str]]
_PYPROJECT_KEYS: _Keys = [("tool", name) for name in ("pytest", "coverage", "tox")]
_PACKAGE_JSON_KEYS: _Keys = [
    *((name,) for name in ("jest", "mocha", "ava")),
    *(("scripts", name) for name in ("pretest", "test", "posttest")),
]

MAX_SETTINGS_BYTES = 4 << 20


def is_settings(path: str) -> bool:
    """Tell whether a file is for nothing but configuring a test run."""
    return bool(_SETTINGS.fullmatch(posixpath.basename(path)))


def is_test(path: str) -> bool:
    return bool(_TEST.fullmatch(posixpath.basename(path)))


def test_folder(path: str) -> str:
    """Return the outermost folder above a path that is named like one for tests, if any."""
    found = _TEST_FOLDER.search(path)
    return path[: found.end()] if found else ""


def has_test_sections(path: str) -> bool:
    """Tell whether a file describes a project, and may also configure its test run."""
    return posixpath.basename(path) in ("pyproject.toml", "setup.cfg", "package.json")


def with_original_test_sections(path: str, original: bytes, edited: bytes) -> bytes | None:
    """Return such a file with all its edits but those to the test run. None if it is malformed."""
    try:
        old, new = original.decode("utf-8-sig"), edited.decode("utf-8-sig")
        if path.endswith(".toml"):
            text = _reset(tomli.loads(old), tomli.loads(new), _PYPROJECT_KEYS, tomli_w.dumps)
        elif path.endswith(".json"):
            text = _reset(
                json.loads(old or "{}"), json.loads(new or "{}"), _PACKAGE_JSON_KEYS, json.dumps
            )
        else:
            text = _reset(_ini(old), _ini(new), [("tool:pytest",)], _ini_text)
    except (ValueError, TypeError, AttributeError, RecursionError, configparser.Error):
        return None
    return edited if text is None else text.encode()


def _reset(old: Any, new: Any, keys: _Keys, dump: Callable[[Any], str]) -> str | None:
    """Give `new` what `old` has under these keys. Return its text, if that has changed it."""
    is_changed = False
    for *tables, name in keys:
        source, target = old, new
        for table in tables:
            source, target = source.get(table, {}), target.setdefault(table, {})
        if source.get(name) != target.get(name):
            is_changed = True
            target.pop(name, None)
            target.update({name: source[name]} if name in source else {})
    return dump(new) if is_changed else None


def _ini_parser() -> configparser.ConfigParser:
    parser = configparser.ConfigParser(interpolation=None, default_section="\0")
    parser.optionxform = str  # type: ignore[assignment,method-assign]
    return parser


def _ini(text: str) -> dict[str, dict[str, str]]:
    parser = _ini_parser()
    parser.read_string("\n".join(text.splitlines()))
    return {name: dict(parser[name]) for name in parser.sections()}


def _ini_text(sections: dict[str, dict[str, str]]) -> str:
    parser, text = _ini_parser(), io.StringIO()
    parser.read_dict(sections)
    parser.write(text)
    return text.getvalue()
