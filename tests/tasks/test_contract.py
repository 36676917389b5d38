"""What a task that was written for Harbor and Docker can observe."""

import uuid

import pytest

from agentenv_gym import InvalidTask
from tests import oci
from tests.support import SEPARATE, pays_if, play, write_task

ENTRYPOINT = b"""#!/bin/sh
echo "$$ $PWD $GIVEN $*" >/tmp/started
httpd -p 80 -h /tmp
exec "$@"
"""


def task_on_busybox(path, toml, test, *entries, **config):
    image = oci.layout(path / "image", oci.busybox(), oci.layer(*entries), **config)
    return write_task(path / "task", f'[environment]\ndocker_image = "{image}"\n{toml}', test)


@pytest.mark.slow
def test_the_log_folders_exist_and_any_user_may_write_there_and_listen_on_port_80(tmp_path, make):
    test = pays_if("cat /logs/{agent,artifacts,verifier}/note && [ ! -e /logs/verifier/link ]")
    env = make(tasks=write_task(tmp_path / "task", '[agent]\nuser = "nobody"', test))
    grade = play(
        env,
        "echo 42 | tee /logs/{agent,artifacts,verifier}/note; ln -s /etc /logs/verifier/link",
        "python3 -c \"import socket; socket.create_server(('127.0.0.1', 80))\"",
        "[ $(df --output=size /dev/shm | tail -1) = 65536 ]",
    )
    assert (grade.reward, grade.output) == (1.0, "42\n" * 3)


def test_the_tests_lie_on_top_of_the_images_and_the_policy_changes_neither(tmp_path, make):
    files = {
        "environment/setup.sh": "mkdir /tests; echo image | tee /tests/{fixture,both}",
        "tests/both": "task\n",
    }
    test = pays_if("cd /tests; ls; cat fixture both")
    env = make(tasks=write_task(tmp_path / "task", "", test, **files))
    grade = play(env, "echo forged >/tests/fixture; touch /tests/conftest.py")
    assert (grade.reward, grade.output) == (1.0, "both\nfixture\ntest.sh\nimage\ntask\n")


@pytest.mark.parametrize(
    ("toml", "private_tests", "reward"),
    [("", None, 1.0), ("", True, 0.0), (SEPARATE, None, 0.0), (SEPARATE, False, 1.0)],
)
def test_who_may_use_the_graders_folders(toml, private_tests, reward, tmp_path, make, caplog):
    test = pays_if("setpriv --reuid=65534 sh -c 'cat /tests/test.sh >/logs/verifier/copy'")
    env = make(tasks=write_task(tmp_path / "task", toml, test), private_tests=private_tests)
    assert play(env).reward == reward
    assert ("set private_tests=False" in caplog.text) == (not reward)


def test_the_grader_runs_by_its_first_line_and_can_read_its_own_output(tmp_path, make):
    test = "#!/bin/sh\necho ${BASH_VERSION-dash} >&2\n"
    test += pays_if("[ -x $0 ] && grep -q dash /logs/verifier/test-stdout.txt")
    grade = play(make(tasks=write_task(tmp_path / "task", "", test)))
    assert (grade.reward, grade.output, grade.files["test-stdout.txt"]) == (1, "dash\n", b"dash\n")


@pytest.mark.parametrize("toml", ["", SEPARATE], ids=["shared", "separate"])
def test_collect_commands_run_before_the_tests_and_leave_the_episode_alone(toml, tmp_path, make):
    toml += '[[verifier.collect]]\ncommand = "false"\n'
    toml += '[[verifier.collect]]\ncommand = "cp /tmp/state /app/answer"\n'
    env = make(tasks=write_task(tmp_path / "task", toml))
    assert play(env, "echo task >/tmp/state").reward == 1.0
    assert env.unwrapped.sandbox.run("ls /app").output == ""


@pytest.mark.conformance
def test_the_entrypoint_is_process_1_and_gets_harbors_command(tmp_path, make):
    start = oci.entry("start", ENTRYPOINT, mode=0o755)
    toml, test = 'workdir = "/work"\nenv = { GIVEN = "yes" }', pays_if("test -e /work/done")
    config = {"Entrypoint": ["/start"], "Cmd": ["sleep", "999999"], "WorkingDir": "/tmp"}
    task = task_on_busybox(tmp_path, toml, test, start, **config)
    env = make(tasks=task)
    env.reset()
    assert env.step("wget -qO- localhost/started")[0] == "1 /tmp yes sh -c sleep infinity\n"
    env = make(tasks=task, entrypoint="service")
    env.reset()
    pid, *rest = env.step("cat /tmp/started")[0].split()
    assert pid != "1" and rest == ["/work", "yes", "sleep", "999999"]


@pytest.mark.slow
def test_the_template_waits_for_the_images_health_check(tmp_path, make):
    entrypoint = ["sh", "-c", '(read -t 4 </dev/ptmx; touch /tmp/up) & exec "$@"', "start"]
    check = {"Test": ["CMD", "test", "-e", "/tmp/up"]}
    env = make(tasks=task_on_busybox(tmp_path, "", ":", Entrypoint=entrypoint, Healthcheck=check))
    env.reset()
    assert env.step("ls /tmp")[0] == "up\n"


@pytest.mark.slow
def test_an_episode_goes_on_and_is_graded_after_process_1_has_ended(tmp_path, make):
    test = pays_if("test -e /tmp/done && test -e /proc/1/cmdline")
    entrypoint = ["sh", "-c", '"$@"; true', "start"]
    env = make(tasks=task_on_busybox(tmp_path, "", test, Entrypoint=entrypoint))
    env.reset()
    assert env.step("killall sleep; sleep 99")[4]["shell_exited"]
    assert env.step("touch /tmp/done; cat /proc/1/cmdline")[0] == "sleep\0infinity\0"
    assert env.step("submit")[1] == 1.0


@pytest.mark.slow
def test_an_entrypoint_that_cannot_be_process_1_runs_as_a_service(tmp_path, make, caplog):
    entrypoint = ["sh", "-c", "echo $0 >>/tmp/started; httpd -p 80 -h /tmp"]
    task = task_on_busybox(tmp_path, "", "true", Entrypoint=entrypoint, Cmd=["own"])
    env = make(tasks=task, store=tmp_path / "store")
    env.reset()
    assert env.step("wget -qO- localhost/started")[0] == "own\n"
    assert "The ENTRYPOINT is run with its CMD" in caplog.text


@pytest.mark.slow
def test_steps_have_the_tools_of_bashrc_and_the_grader_does_not(tmp_path, make):
    setup = """
        mkdir -p /opt/project; echo 'echo project' >/opt/project/which-env; chmod +x /opt/project/*
        cat >~/.bashrc <<'END'
        [ -z "$PS1" ] && return
        echo Welcome; read answer; alias rm='rm -i'; echo >>/tmp/times-read
        PATH=/opt/project:$PATH
END
    """
    test = pays_if("! which-env")
    task = write_task(tmp_path / "task", "", test, **{"environment/setup.sh": setup})
    env = make(tasks=task)
    env.reset()
    assert env.step("which-env; wc -l </tmp/times-read; rm /tmp/times-read")[0] == "project\n1\n"
    env.step("exit")
    assert env.step("which-env; echo exit >~/.bashrc; exit")[0].startswith("project\n")
    assert (
        env.step("echo on")[0] == "this shell starts without ~/.bashrc, which did not finish\non\n"
    )
    assert env.step("submit")[1] == 1.0
    env = make(tasks=task, bashrc=False)
    env.reset()
    assert env.step("which-env")[4]["exit_code"] == 127


def test_a_bashrc_that_ends_the_shell_is_left_out_with_a_warning(tmp_path, make, caplog):
    # The warning comes when the template is built, so no earlier run may have the same one.
    files = {"environment/setup.sh": f"echo 'exec cat' >~/.bashrc # {uuid.uuid4()}"}
    env = make(tasks=write_task(tmp_path / "task", **files))
    env.reset()
    assert env.step("echo fine")[0] == "fine\n" and "Steps run without it" in caplog.text


def test_an_edit_after_loading_changes_no_reward(tmp_path, make):
    test = pays_if("grep -q old /tests/small && grep -q old /tests/large")
    large = f"{tmp_path}\n" + "old\n" * 400_000
    task = write_task(tmp_path / "task", "", test, **{"tests/small": "old", "tests/large": large})
    env = make(tasks=task)
    (task / "tests/test.sh").write_text(pays_if("false"))
    (task / "tests/small").write_text("new")
    env.reset()
    (task / "tests/large").write_text(f"{tmp_path}\n" + "new\n" * 400_000)
    assert env.step("submit")[1] == 1.0
    late = make(tasks=task)
    (task / "tests/large").unlink()
    with pytest.raises(InvalidTask, match="large has changed since the task was loaded"):
        late.reset()
