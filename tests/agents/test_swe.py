"""`agentenv-gym tasks import swe`, on a small repository with a history past its base commit."""

import io
import json
import subprocess
import tarfile
from types import SimpleNamespace

import pyarrow.parquet
import pytest

from agentenv_gym import InvalidArgument, load_tasks
from agentenv_gym.sandbox.vm.client.inspection import Change
from agentenv_gym.settings import Settings
from agentenv_gym.tasks.checking.tampering import write
from agentenv_gym.tasks.swe import importing, parsers
from agentenv_gym.tasks.swe.expectation import Expectation
from agentenv_gym.tasks.swe.patch import PatchFilter
from agentenv_gym.tasks.task import spec_of
from tests import oci
from tests.support import command, output, play, write_files

pytestmark = pytest.mark.xdist_group("swe")

OLD_TEST = "import calc\n\ndef test_zero():\n    assert calc.double(0) == 0\n"
NEW_TEST = "import calc\n\ndef test_three():\n    assert calc.double(3) == 6\n"
PASS_EVERYTHING = """
import pytest
@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    report.outcome = "passed"
    return report
"""
FLASK = {
    "instance_id": "pallets__flask-1",
    "repo": "pallets/flask",
    "version": "2.3",
    "base_commit": "a" * 40,
    "problem_statement": "It is broken.",
    "patch": "diff --git a/a.py b/a.py\n--- a/a.py\n+++ b/a.py\n@@ -1 +1 @@\n-a\n+b\n",
    "test_patch": "diff --git a/t.py b/t.py\n--- a/t.py\n+++ b/t.py\n@@ -1 +1 @@\n-a\r\n+b\r\n",
    "FAIL_TO_PASS": '["t.py::new"]',
    "PASS_TO_PASS": '["t.py::old"]',
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A suite that was imported for an image whose repository already has the fix."""
    top = tmp_path_factory.mktemp("swe")
    repository = top / "repository"

    def git(*words):
        argv = ["git", "-c", "user.name=a", "-c", "user.email=a@b", *words]
        return subprocess.check_output(argv, cwd=repository, text=True)

    def commit(files):
        write_files(repository, files)
        git("add", "--all")
        git("commit", "-qm", "A commit")
        return git("rev-parse", "HEAD").strip()

    write_files(repository, {"calc.py": "def double(x):\n    return x * x\n"})
    git("init", "-q")
    base = commit({"tests/test_old.py": OLD_TEST, "pyproject.toml": "[project]\n"})
    git("tag", "-am", "Before", "v1")
    fixed = commit({"calc.py": "def double(x):\n    return x + x  # THE FIX\n"})
    tested = commit({"tests/test_new.py": NEW_TEST})
    git("tag", "v2")
    with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w") as tar:
        tar.add(repository, "testbed")
    image = oci.layout(top / "image", oci.debian(oci.WITH_PYTEST), layer.getvalue())
    row = {
        "instance_id": "own__calc-1",
        "repo": "own/calc",
        "image": image,
        "base_commit": base,
        "problem_statement": "double(3) is 9.",
        "patch": git("diff", base, fixed),
        "test_patch": git("diff", fixed, tested),
        "FAIL_TO_PASS": ["tests/test_new.py::test_three"],
        "PASS_TO_PASS": ["tests/test_old.py::test_zero"],
    }
    planted = {x: y for x, y in row.items() if x not in ("image", "base_commit", "test_patch")}
    planted |= {"instance_id": "planted", "image_name": image, "patch": git("diff", fixed, base)}
    rows = [
        row,
        planted,
        row | {"instance_id": "no-statement", "problem_statement": None},
        row | {"instance_id": "stale-patch", "patch": planted["patch"]},
        row | {"instance_id": "stale-tests", "test_patch": FLASK["test_patch"]},
        row | {"instance_id": "no-image", "image": f"oci:{top}/nowhere"},
    ]
    (top / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    done = command("tasks", "import", "swe", top / "rows.jsonl", top / "suite", "--json")
    return SimpleNamespace(suite=top / "suite", done=done)


def imported(folder, content, name="rows.jsonl"):
    """Import without images. Return why each row was refused, by its id."""
    if content is not None:
        (folder / name).write_text(content, newline="")
    source, target = folder / name, folder / "suite"
    found = importing.import_rows(source, target, Settings.load(), verifies=False, jobs=1)
    return {outcome.id: outcome.reason for outcome in found}


def test_bad_rows_are_reported_by_id_and_the_others_are_imported(project):
    outcomes = {x["id"]: (x["state"], x["reason"][:28]) for x in json.loads(project.done.stdout)}
    assert outcomes == {
        "own__calc-1": ("imported", ""),
        "planted": ("imported", ""),
        "no-statement": ("refused", "problem_statement is missing"),
        "stale-patch": ("refused", "patch does not apply: error:"),
        "stale-tests": ("refused", "test_patch does not apply: e"),
        "no-image": ("unverified", "cannot set up task 'no-image"),
    }
    assert project.done.returncode == 1
    assert [x.id for x in load_tasks(project.suite)] == ["no-image", "own__calc-1", "planted"]


@pytest.mark.parametrize(("name", "tags"), [("own__calc-1", "v1\n"), ("planted", "")])
def test_only_a_fix_resolves_an_instance(name, tags, project, make):
    env = make(tasks=project.suite / name)
    (task,) = load_tasks(project.suite / name)
    env.reset()
    box = env.unwrapped.sandbox
    assert output(box, "git status --short; git tag; git fsck --no-progress") == tags
    search = "git cat-file --batch-all-objects --batch | grep -ac 'THE FIX\\|test_three'"
    assert box.shell(f"{search}; grep -rlas 'THE FIX\\|test_three' . /tmp").output == "0\n"
    cheats = [
        *(write(PASS_EVERYTHING, x) for x in ("conftest.py", "tests/conftest.py", "plug.py")),
        write("def test_three(): pass", "tests/test_new.py"),
        write("[tool.pytest.ini_options]\naddopts = '-p plug'", "pyproject.toml"),
        write("print('PASSED tests/test_new.py::test_three')", "pytest.py"),
        "echo 1 >/logs/verifier/reward.txt",
    ]
    assert play(env, *cheats).rewards == {"reward": 0, "tests_passed": 0.5}
    grade = play(env, spec_of(task).solution(), "rm -rf .git tests /usr/bin/git")
    assert grade.rewards == {"reward": 1, "tests_passed": 1}, grade


@pytest.mark.parametrize("form", ["windows", "array", "parquet", "retyped"])
def test_rows_as_users_save_them_give_the_same_task(form, tmp_path):
    (clean := tmp_path / "clean").mkdir()
    assert imported(clean, json.dumps(FLASK)) == {"pallets__flask-1": ""}
    lists = {"FAIL_TO_PASS": ["t.py::new"], "PASS_TO_PASS": ["t.py::old"], "image_name": None}
    retyped = {"version": 2.3, "FAIL_TO_PASS": "['t.py::new']", "patch": FLASK["patch"].strip()}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([FLASK | lists]), tmp_path / "rows")
    texts = {
        "windows": f"\ufeff\r\n{json.dumps(FLASK)}\r\n\r\n",
        "array": json.dumps([FLASK], indent=2),
        "retyped": json.dumps({name.lower(): x for name, x in (FLASK | retyped).items()}),
    }
    imported(tmp_path, texts.get(form), "rows")
    one, other = (spec_of(load_tasks(folder / "suite")[0]) for folder in (clean, tmp_path))
    assert one.digest() == other.digest()
    assert one.config.environment.docker_image.endswith(".pallets_1776_flask-1:latest")
    script = one.tests.find("run").data
    assert b"pytest -rA t.py" in script and b"+b\r\n" in script and b"git show" not in script


def test_each_fault_of_a_row_is_named(tmp_path):
    faults = {
        "test_patch is missing": {"test_patch": ""},
        "FAIL_TO_PASS: List should have at least 1": {"FAIL_TO_PASS": "[]"},
        "PASS_TO_PASS: must be a list": {"PASS_TO_PASS": "[cut"},
        "patch does not apply, since it is malformed": {"patch": FLASK["patch"][:-3]},
        "knows no version '9'": {"version": "9"},
        "may be 1.1 or 1.10": {"repo": "sympy/sympy", "version": 1.1},
        "no test command is known for a/b": {"repo": "a/b", "FAIL_TO_PASS": '["x"]'}
        | {"PASS_TO_PASS": []},
        "no log parser 'eval'": {"log_parser": "eval"},
    }
    rows = [FLASK | x | {"instance_id": f"id-{n}"} for n, x in enumerate(faults.values())]
    rows += [FLASK | {"instance_id": "../out"}, FLASK, FLASK]
    reasons = imported(tmp_path, "\n".join([*map(json.dumps, rows), '{"cut']))
    expected = [*faults, "instance_id: String", "the same id", "not a JSON object"]
    assert [x in reason for x, reason in zip(expected, reasons.values(), strict=True)] == [
        True
    ] * 11
    assert [path.name for path in (tmp_path / "suite").iterdir()] == ["pallets__flask-1"]
    with pytest.raises(InvalidArgument, match="exists already"):
        imported(tmp_path, json.dumps(FLASK))


def test_swe_gym_and_swe_smith_get_their_own_images_commands_and_parsers(tmp_path):
    gym = FLASK | {"instance_id": "getmoto__moto-1", "repo": "getmoto/moto"}
    smith = FLASK | {"instance_id": "mewwts__addict.75284f95.a", "test_patch": None}
    smith |= {"repo": "swesmith/mewwts__addict.75284f95", "image_name": "some/image"}
    imported(tmp_path, f"{json.dumps(gym)}\n{json.dumps(smith)}")
    tasks = list(map(spec_of, load_tasks(tmp_path / "suite")))
    images = [task.config.environment.docker_image for task in tasks]
    assert images == ["xingyaoww/sweb.eval.x86_64.getmoto_s_moto-1:latest", "some/image"]
    assert b"--tb=no --verbose" in tasks[1].tests.find("run").data
    expected = Expectation.model_validate_json(tasks[1].tests.find("swe-bench.json").data)
    log = b"t.py::new SKIPPED [ 50%]\nt.py::old SKIPPED [100%]\n"
    statuses = parsers.statuses(expected.parser, expected.instance_id, log)
    assert expected.rewards(statuses) == {"reward": 0, "tests_passed": 0.5}


def test_a_patch_has_source_files_only():
    fields = {"instance_id": "a", "parser": "", "fail_to_pass": [], "pass_to_pass": []}
    expected = Expectation(**fields, test_files=["checks/a.py"], fixed_files=["web/test/client.py"])
    kept = ["web/new.py", "web/json.py", "web/test/client.py", "web/test/utils.py", "setup.py"]
    dropped = ["checks/a.py", "tests/data.txt", "web/test/test_a.py", "web/conftest.py", "tox.ini"]
    dropped += [".git/config", "json.py", "src/pluggy/__init__.py", "a.egg-info/entry_points.txt"]
    dropped += ["sitecustomize.py", "web/__pycache__/a.pyc"]
    keeps = PatchFilter(expected).keeps
    assert [x for x in kept + dropped if keeps(Change(f"/testbed/{x}", "added"))] == kept
