import pytest

from agentenv_gym import InvalidTask
from tests.support import SEPARATE, write_task


def test_the_environment_is_in_place_and_its_services_run(tmp_path, make):
    toml = SEPARATE + '[environment]\nworkdir = "/work"\nmemory_mb = 192\nenv = { COLOUR = "red" }'
    files = {"environment/a/b.txt": "data", "environment/setup.sh": "sleep 999 &"}
    env = make(tasks=write_task(tmp_path / "task", toml, **files))
    env.reset()
    script = "pwd; echo $COLOUR; find . /dev/shm /tests -type f 2>&-; pgrep -c sleep"
    assert env.step(script)[0] == "/work\nred\n./a/b.txt\n1\n"
    assert int(env.step("free -m")[0].split()[7]) <= 192


def test_a_changed_file_gives_a_new_template(tmp_path, make):
    for text in "old", "new":
        env = make(tasks=write_task(tmp_path / "task", **{"environment/file": text}))
        env.reset()
        assert env.step("cat file")[0] == text


def test_a_failing_setup_shows_its_output(tmp_path, make):
    env = make(tasks=write_task(tmp_path / "task", **{"environment/setup.sh": "echo oops; exit 3"}))
    with pytest.raises(InvalidTask, match=r"setup\.sh exited with 3:\noops"):
        env.reset()


def test_a_link_cannot_smuggle_a_host_file_in(tmp_path, make):
    folder = write_task(tmp_path / "task", **{"environment/file": ""})
    (folder / "environment" / "link").symlink_to("/etc/passwd")
    with pytest.raises(InvalidTask, match="link is a link to something other"):
        make(tasks=folder).reset()
