"""The task folder that stands for one row."""

import shlex
from pathlib import Path

import tomli_w

from agentenv_gym.tasks import authoring
from agentenv_gym.tasks.config import TESTS
from agentenv_gym.tasks.swe import expectation, harness
from agentenv_gym.tasks.swe.expectation import REPOSITORY, Expectation
from agentenv_gym.tasks.swe.rows import BadRow, Row

_INSTRUCTION = f"""\
Resolve this issue in the repository at {REPOSITORY}. Change its source code. Changes to its tests,
or to how they are run, are left out when your work is graded.

"""
_SETUP = f"""\
set -eo pipefail
cd {REPOSITORY}
git() {{ command git -c safe.directory='*' -c user.name=task -c user.email=task@localhost "$@"; }}
"""
# These are SWE-bench's own limits.
_MEMORY_MIB, _TEST_SECONDS = 4096, 1800
_SETUP_SECONDS = 3600


def write(row: Row, folder: Path) -> None:
    """Write a task that the policy plays in the row's image, with a separate grader."""
    tests = harness.of(row)
    named = harness.files_of(row.fail_to_pass + row.pass_to_pass)
    expected = Expectation(
        instance_id=row.instance_id,
        parser=tests.parser,
        fail_to_pass=row.fail_to_pass,
        pass_to_pass=row.pass_to_pass,
        lists_failures_only=tests.lists_failures_only,
        test_files=sorted({*named, *_files_in(row, "test_patch")}),
        fixed_files=_files_in(row, "patch"),
    )
    texts = {
        "task.toml": _toml(row, tests.image),
        "instruction.md": f"{_INSTRUCTION}{row.problem_statement.strip()}\n",
        "environment/setup.sh": _SETUP + _setup(row),
        "solution/solve.sh": f"{fixing(row)}\n",
        # Only a script named *.sh loses its Windows line ends, which a patch in this one may need.
        "tests/run": tests.script,
        "tests/test.sh": f"#!/bin/bash\nexec bash {TESTS}/run\n",
        f"tests/{expectation.FILE}": expected.model_dump_json(indent=1),
    }
    authoring.write_texts(folder, texts)


def fixing(row: Row) -> str:
    """Return the command that applies the published fix. As in SWE-bench, it may need fuzz."""
    reverse = " --reverse" * row.plants_the_bug
    saving = harness.piping(row.patch, "cat >/tmp/fix.patch")
    attempts = f"git apply{reverse} /tmp/fix.patch || "
    attempts += f"patch --force --no-backup-if-mismatch{reverse} --fuzz=5 -p1 -i /tmp/fix.patch"
    return f"{saving}\ncd {REPOSITORY} && {{ {attempts}; }}"


def _setup(row: Row) -> str:
    kit = authoring.KITS / "swe"
    if not row.plants_the_bug:
        return f"base={row.base_commit}\n\n{(kit / 'prune-history.sh').read_text()}"
    planting = harness.piping(row.patch, "git apply - || { echo 'patch does not apply'; exit 1; }")
    hidden = shlex.join(harness.files_of(row.fail_to_pass))
    return f"{planting}\nhidden_tests=({hidden})\n\n{(kit / 'start-history.sh').read_text()}"


def _toml(row: Row, image: str) -> str:
    size = {"workdir": REPOSITORY, "memory_mb": _MEMORY_MIB, "build_timeout_sec": _SETUP_SECONDS}
    verifier: dict[str, object] = {
        "environment_mode": "separate",
        "timeout_sec": _TEST_SECONDS,
        "network_mode": "public",
    }
    if row.plants_the_bug:
        verifier["environment"] = size | {"env": {"KEEPS_TESTS": "1"}}
    return tomli_w.dumps(
        {
            "artifacts": [REPOSITORY],
            "metadata": {"category": "debugging", "repo": row.repo},
            # With a network, the policy could fetch the published fix.
            "environment": size | {"docker_image": image, "network_mode": "no-network"},
            "verifier": verifier,
        }
    )


def _files_in(row: Row, field: str) -> list[str]:
    import unidiff

    if not (text := getattr(row, field)):
        return []
    try:
        patched = unidiff.PatchSet(text)
    except (unidiff.UnidiffParseError, UnboundLocalError) as error:
        raise BadRow(f"{field} does not apply, since it is malformed: {error!s:.200}") from None
    names = {name.strip('"') for file in patched for name in (file.source_file, file.target_file)}
    if not names:
        raise BadRow(f"{field} does not apply, since it is no diff")
    return sorted(name.partition("/")[2] for name in names - {"/dev/null"})
