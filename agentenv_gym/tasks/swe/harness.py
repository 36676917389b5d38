"""How a row's tests are run and read, and in which image, as its data set's own harness has it."""

import base64
import re
import shlex
from dataclasses import dataclass

from agentenv_gym.tasks.swe import parsers
from agentenv_gym.tasks.swe.expectation import END, REPOSITORY, START
from agentenv_gym.tasks.swe.rows import BadRow, Row

# SWE-Gym's harness is not on PyPI. All of these use pytest, and have images under another name.
_SWE_GYM = """
    bokeh/bokeh conan-io/conan dask/dask facebookresearch/hydra getmoto/moto iterative/dvc
    modin-project/modin pandas-dev/pandas project-monai/monai pydantic/pydantic python/mypy
""".split()  # noqa: SIM905
_ACTIVATE = "[ -e /opt/miniconda3/bin/activate ] && . /opt/miniconda3/bin/activate testbed"
_PYTEST = "$(command -v python || echo python3) -m pytest -rA --color=no"
_PYTEST_PARSER = "parse_log_pytest"
# The first three would copy the policy's text into the log. The last is meant to reset the test
# files, and when there are none it undoes how the image was prepared.
_DROPPED = re.compile(r"git (?:status|show|-c core\.fileMode=false diff \w+|checkout \w+) *")


@dataclass(frozen=True)
class Harness:
    """What runs one row's tests. `script` is for bash, and `parser` for `parsers.find`."""

    image: str
    script: str
    parser: str
    lists_failures_only: bool = False


def of(row: Row) -> Harness:
    from swebench.harness.constants import FAIL_ONLY_REPOS

    commands, parser = _for_planted_bug(row) if row.plants_the_bug else _for_test_patch(row)
    parser = row.log_parser or row.install_config.log_parser or parser
    try:
        parsers.find(parser, row.instance_id)
    except KeyError:
        raise BadRow(f"swebench has no log parser {parser!r}") from None
    lines = ["set -xo pipefail", *(x for x in commands if not _DROPPED.fullmatch(x)), ""]
    return Harness(_image(row), "\n".join(lines), parser, row.repo in FAIL_ONLY_REPOS)


def piping(text: str, command: str) -> str:
    """Return a command that gets a text as its input, whatever the text holds."""
    encoded = base64.encodebytes(text.encode(errors="replace")).decode()
    return f"base64 -d <<'END_OF_TEXT' | {command}\n{encoded}END_OF_TEXT"


def files_of(tests: list[str]) -> list[str]:
    """Return the files that pytest's names of tests begin with."""
    return sorted({test.partition("::")[0] for test in tests if "::" in test})


def _image(row: Row) -> str:
    name = row.instance_id.lower()
    if row.image or row.image_name:
        return row.image or row.image_name
    if row.repo.lower() in _SWE_GYM:
        return f"xingyaoww/sweb.eval.x86_64.{name.replace('__', '_s_')}:latest"
    return f"swebench/sweb.eval.x86_64.{name.replace('__', '_1776_')}:latest"


def _for_test_patch(row: Row) -> tuple[list[str], str]:
    from swebench.harness.constants import MAP_REPO_VERSION_TO_SPECS
    from swebench.harness.log_parsers import MAP_REPO_TO_PARSER
    from swebench.harness.test_spec.create_scripts import make_eval_script_list

    known = MAP_REPO_TO_PARSER.get(row.repo)
    parser = known.__name__ if known else _PYTEST_PARSER
    if row.eval_script:
        if START not in row.eval_script or END not in row.eval_script:
            raise BadRow(f"its eval_script lacks the lines {START!r} and {END!r}")
        return row.eval_script.split("\n"), parser
    if row.install_config.test_cmd or not known:
        applying = piping(row.test_patch, "git apply - || exit")
        return _marked([applying], _own_command(row)), parser
    versions = MAP_REPO_VERSION_TO_SPECS[row.repo]
    version = _version(row, list(versions))
    instance = row.model_dump() | {"version": version}
    places = "testbed", REPOSITORY, row.base_commit
    return make_eval_script_list(instance, versions[version], *places, row.test_patch), parser


def _for_planted_bug(row: Row) -> tuple[list[str], str]:
    from swesmith.profiles import registry

    key = next((x for x in (row.repo, row.instance_id.rpartition(".")[0]) if x in registry), None)
    if key is None:
        return _marked([], _own_command(row)), _PYTEST_PARSER
    profile = registry.get(key)
    files = files_of(row.fail_to_pass + row.pass_to_pass) if profile.min_testing else []
    return _marked([], f"{profile.test_cmd} {shlex.join(files)}"), parsers.SMITH + key


def _own_command(row: Row) -> str:
    """Return the command for a repository that no package knows."""
    tests = row.fail_to_pass + row.pass_to_pass
    if not (files := files_of(tests)):
        raise BadRow(
            f"no test command is known for {row.repo}, and its tests are not named as pytest's "
            "are. Give the row an eval_script and a log_parser."
        )
    # One file of mypy's stands for thousands of cases.
    targets = sorted({x.partition("[")[0] for x in tests}) if row.repo == "python/mypy" else files
    command = row.install_config.test_cmd or f"{_PYTEST} --continue-on-collection-errors"
    return f"{command} {shlex.join(targets)}"


def _marked(before: list[str], command: str) -> list[str]:
    return [_ACTIVATE, f"cd {REPOSITORY}", *before, f": '{START}'", command, f": '{END}'"]


def _version(row: Row, known: list[str]) -> str:
    """Find a row's version among swebench's. A table may have turned "1.10" into the number 1.1."""
    if isinstance(row.version, str):
        matches = [x for x in known if x == row.version.strip()]
    else:
        matches = [x for x in known if re.fullmatch(r"\d+(\.\d+)?", x) and float(x) == row.version]
    if len(matches) > 1:
        raise BadRow(f"its version {row.version} may be {' or '.join(matches)}: save it as text")
    if not matches:
        raise BadRow(
            f"swebench knows no version {row.version!r} of {row.repo}"
            if row.version != ""
            else "version is missing"
        )
    return matches[0]
