import os
import posixpath
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentenv_gym import GuestError
from agentenv_gym.guest import parts
from agentenv_gym.guest import protocol as wire
from agentenv_gym.guest.parts import Part
from agentenv_gym.guest.trees import exclusion
from agentenv_gym.tasks.grading.artifacts import stays_inside
from tests.support import SEPARATE, client_told, pays_if, play, write_task

TOML = SEPARATE.replace("/app/answer", "/app/out")
FILE = stat.S_IFREG | 0o644


@pytest.mark.conformance
def test_links_that_stay_inside_arrive_and_times_are_kept(tmp_path, make):
    test = pays_if("cd /app/out; find . -type l | sort; cat current d/*; stat -c %Y v2")
    grade = play(
        make(tasks=write_task(tmp_path / "task", TOML, test)),
        "mkdir -p real/d; ln -s real out; cd out; echo 42 >v2; touch -d @1000 v2",
        "ln -s v2 current; ln -s ../current d/up; ln -s /app/out/v2 d/whole",
        "ln -s /tests/test.sh leak; ln -s leak chain; ln -s ../../tests d-out; ln -s loop loop",
    )
    assert (grade.reward, grade.output) == (1, "./current\n./d/up\n./d/whole\n42\n42\n42\n1000\n")


def test_a_grader_that_is_not_root_can_build_among_the_artifacts(tmp_path, make):
    toml = TOML.replace('"/app/out"', '"/app/out", "srv/main.c"') + 'user = "nobody"'
    test = pays_if("cd /app/out && cp deep/source deep/built && cp /srv/main.c /srv/main")
    env = make(tasks=write_task(tmp_path / "task", toml, test))
    grade = play(env, "umask 077; mkdir -p out/deep; touch out/deep/source /srv/main.c")
    assert grade.reward == 1.0, grade


@pytest.mark.exhaustive
def test_a_large_file_and_many_small_ones_arrive_whole(tmp_path, make):
    test = pays_if("cd /app/out; cksum model.bin | cmp - sum && [ $(ls | wc -l) = 5002 ]")
    grade = play(
        make(tasks=write_task(tmp_path / "task", TOML, test)),
        "mkdir out; cd out; yes 123456 | head -c 80M >model.bin; cksum model.bin >sum",
        "touch {1..5000}",
    )
    assert grade.reward == 1.0, grade


def test_a_users_link_does_not_fetch_what_only_root_can_read(tmp_path, make):
    setup = {"environment/setup.sh": "chmod 777 .; mkdir -m 700 /secret; touch /secret/answer"}
    toml, test = f'{TOML}[agent]\nuser = "nobody"', pays_if("test -e /app/out/answer")
    env = make(tasks=write_task(tmp_path / "task", toml, test, **setup))
    assert play(env, "ln -s /secret out").reward == 0.0


@pytest.mark.parametrize(
    ("pattern", "excluded"),
    [
        ("*.log", ["a.log", "src/b.log"]),
        ("build/", ["build", "src/build"]),
        ("./build", ["build"]),
        ("src/*", ["src/b.log", "src/build"]),
    ],
)
def test_exclusions_match_as_in_tar(pattern, excluded):
    paths = ["a.log", "build", "rebuild", "src", "src/b.log", "src/build"]
    assert list(filter(exclusion([pattern]), paths)) == excluded


names = st.lists(st.sampled_from(["a", "b", "d", "..", "out", "."]), min_size=1, max_size=4)


@given(st.dictionaries(st.sampled_from(["a", "b", "d/a", "d/b"]), names.map("/".join)))
def test_a_link_that_is_kept_leads_inside_on_a_real_file_system(tmp_path_factory, targets):
    top = tmp_path_factory.mktemp("links") / "out"
    (top / "d").mkdir(parents=True)
    links = {f"{top}/{path}": target for path, target in targets.items()}
    kept = [path for path in links if stays_inside(path, links, [str(top)])]
    for path in kept:
        os.symlink(links[path], path)
    for path in kept:
        assert posixpath.commonpath([os.path.realpath(path), top]) == str(top)


@pytest.mark.parametrize(
    "sent",
    [
        [],
        [Part("../tests/test.sh", FILE)],
        [Part("/tests", FILE)],
        [Part("a", stat.S_IFCHR)],
        [Part("a", FILE, b"more than it said", size=1)],
        [Part("a", FILE, b"x", size=9, offset=5)],
        [Part("a", FILE, b"x", size=9), Part("a", FILE, b"x", size=9, offset=1)],
        [Part("a", stat.S_IFLNK, b"\0")],
    ],
)
def test_a_malformed_tree_is_the_guests_fault(sent):
    ((batch, _),) = parts.batches(sent)
    for damaged in batch, batch[:-1]:
        with pytest.raises(GuestError, match="the guest sent"):
            list(client_told(wire.Batch(damaged, is_last=False)).read_tree("/app"))
