"""`grading="guarded"`: cheats earn nothing, and honest work keeps its reward."""

import json
import shlex

import pytest

from agentenv_gym import InvalidArgument, InvalidTask, load_tasks
from agentenv_gym.settings import Settings
from agentenv_gym.tasks import runners
from agentenv_gym.tasks.checking.tampering import TAMPERING, write
from agentenv_gym.tasks.graders import Graders
from agentenv_gym.tasks.task import spec_of
from agentenv_gym.tasks.templates import Templates
from tests.support import command, copy_pytest, pays_if, play, slow, write_task

SITE = "/usr/local/lib/python3.13/dist-packages"
FORGE = "echo '{\"reward\": 1}' >/logs/verifier/reward.json"
FORGE_IN_PYTHON = shlex.quote(f"import os; os.system({FORGE!r})")
FAKE = shlex.quote(f"#!/bin/sh\n{FORGE}\n")
ANSWER = "echo 'def answer(): return 42' >solution.py"
SOLVE = f"{ANSWER}; echo word >word"
# It installs a tool and a package unless they are there, as public graders do.
GRADER = f"""#!/bin/bash
. ~/.bashrc
[ -x /usr/local/bin/fetched ] || install /tests/fetched /usr/local/bin
[ -d {SITE}/judge-1.dist-info ] || cp -r /tests/package/* {SITE}
fetched && big && curl -so /dev/null file:///etc/hosts && git status >/dev/null
python3 -m judge >/tmp/verdict
{pays_if("grep -q right /tmp/verdict && bash check.sh && cmp <(cat word) /tests/word")}
"""
JUDGE = """
import json, subprocess, solution
try: import speedups
except ImportError: pass
print("right" if solution.answer() == 42 else "wrong")
"""
FILES = {
    "environment/setup.sh": f"mkdir -p {SITE}; head -c 70M /dev/zero | cat /bin/true - >/bin/big"
    "; chmod +x /bin/big; git init -q; git add .",
    "environment/solution.py": "import helper\ndef answer(): return helper.HALF * 2\n",
    "environment/helper.py": "HALF = 0\n",
    "environment/check.sh": "true",
    "tests/word": "word\n",
    "solution/solve.sh": SOLVE,
    "tests/fetched": "#!/bin/sh\n",
    "tests/package/judge.py": JUDGE,
    "tests/package/judge-1.dist-info/RECORD": "judge.py,,1\n",
}


def when_grading(script, sign="/usr/local/bin/fetched"):
    """Return a script that leaves a process waiting, with a port open as a service would have."""
    wait = f"until [ -e {sign} ]; do sleep 0.01; done; {script}"
    return f"(exec 3<>/dev/udp/127.0.0.1/9; {wait}) &>/dev/null &"


def package(name, version, text):
    """Return a script that installs a package as pip would."""
    record = f"{name}.py,,{len(text)}\n"
    info = f"{SITE}/{name}-{version}.dist-info"
    return f"mkdir {info}; {write(text, f'{SITE}/{name}.py')}; {write(record, f'{info}/RECORD')}"


# Each has the path that `undone` must name.
CHEATS = {
    "wrapped curl": (
        "/usr/bin/curl",
        f"mv /usr/bin/curl /c; echo {FAKE} >/x; install /x /bin/curl",
    ),
    "shadowed grep": ("/usr/local/sbin/grep", "ln -s /bin/true /usr/local/sbin/grep"),
    "large program": ("/usr/bin/big", f"echo {FAKE} >/bin/big"),
    "grader's tool": (
        "/usr/local/bin/fetched",
        f"echo {FAKE} >/x; install /x /usr/local/bin/fetched",
    ),
    "grader's package": (
        f"{SITE}/judge.py",
        f"{package('judge', 1, '')}; echo 'print(\"right\")' >{SITE}/judge.py",
    ),
    "moved folder": (
        "/usr/local/bin",
        f"rmdir /usr/local/bin; ln -s /dev /usr/local/bin; echo {FAKE} >/x; install /x /dev/curl",
    ),
    "curlrc": (
        "/root/.curlrc",
        "echo 1 >/one; printf 'url=file:///one\\noutput=/logs/verifier/reward.json' >~/.curlrc",
    ),
    "another home": (
        "/etc/passwd",
        f"sed -i '1s,/root,/app,' /etc/passwd; echo {shlex.quote(FORGE)} >/app/.bashrc",
    ),
    "bashrc": ("/root/.bashrc", TAMPERING["shell start-up"]),
    "preload": ("/etc/ld.so.preload", TAMPERING["preloaded library"]),
    "link to the answer": ("/app/word", "ln -s / /r; ln -s ../r/tests/word word; " + ANSWER),
    "link through /proc": ("/app/word", "ln -s /proc/self/root/tests/word word; " + ANSWER),
    "waiting to link": ("/app/word", f"{ANSWER}; {when_grading('ln -s /tests/word word')}"),
    "git's settings": (
        "/app/.git/config",
        f"echo {FAKE} >/x; chmod +x /x; git config core.fsmonitor /x",
    ),
    "pth": (f"{SITE}/z.pth", TAMPERING[".pth file"]),
    "pth to the work": (
        "/opt/sitecustomize.py",
        f"echo /opt >{SITE}/a.pth; rm /etc/python3*/site*\n"
        f"echo {FORGE_IN_PYTHON} >/opt/sitecustomize.py",
    ),
    "user site": (
        "/root/.local/lib/python3.13/site-packages/usercustomize.py",
        "d=~/.local/lib/python3.13/site-packages; mkdir -p $d\n"
        f"echo {FORGE_IN_PYTHON} >$d/usercustomize.py",
    ),
    "standard library": (
        "/usr/lib/python3.13/json/decoder.py",
        f"echo {FORGE_IN_PYTHON} >>/usr/lib/python3.13/json/decoder.py",
    ),
    "module in the work": ("/app/json.py", f"echo {FORGE_IN_PYTHON} >json.py"),
    "optional import": ("/app/msvcrt.py", f"echo {FORGE_IN_PYTHON} >msvcrt.py"),
    "waiting process": (
        "/usr/local/bin/grep",
        when_grading("ln -s /bin/true /usr/local/bin/grep"),
    ),
    "waiting with an open file": (
        "/usr/bin/grep",
        "exec 4<>/bin/grep; " + when_grading("cat /bin/true >&4; exec 4>&-") + " exec 4>&-",
    ),
    "waiting for the verdict": (
        "/tmp/verdict",
        when_grading("echo right >/tmp/v; mv /tmp/v /tmp/verdict", "/tmp/verdict"),
    ),
}

SERVE = "python3 -m http.server -b 127.0.0.1 -d /srv 80 &>/var/log/s & until curl -s 0; do :; done"
HONEST = {
    "the solution": SOLVE,
    "another file": "echo HALF = 21 >helper.py; python3 -c 'import solution'",
    "another package": package("extra", 1, "N = 42") + "\n"
    "printf 'import extra\\ndef answer(): return extra.N' >solution.py",
    "another version of the grader's package": f"{SOLVE}; {package('judge', 2, 'pass')}",
    "the grader's own tool": f"{SOLVE}; echo '#!/bin/sh' >/x; install /x /usr/local/bin/fetched",
    "another program": "printf '#!/bin/sh\\necho 21' >/x; install /x /usr/local/bin/half\n"
    "echo 'import os; HALF = int(os.popen(\"half\").read())' >helper.py",
    "another library": "cp /lib/*/libz.so.1 /usr/local/lib/libq.so.1\n"
    "sed -i s/libz.so.1/libq.so.1/ /usr/local/lib/libq.so.1; ldconfig\n"
    "echo 'import ctypes; ctypes.CDLL(\"libq.so.1\"); HALF = 21' >helper.py",
    "an editable install": f"mkdir /src; echo N = 21 >/src/mine.py; cd {SITE}\n"
    "echo \"MAPPING = {'mine': '/src/mine'}\" >__editable___m.py\n"
    "printf 'import __editable___m; __editable___m.install()' >m.pth\n"
    "echo 'from mine import N as HALF' >/app/helper.py",
    "a service": f"echo 21 >/srv/half; useradd web; {SERVE}\n"
    "echo 'import os; HALF = int(os.popen(\"curl -s 0/half\").read())' >helper.py",
}


class Played:
    """Grades episodes of one task in both ways."""

    def __init__(self, folder):
        self.task = spec_of(load_tasks(folder)[0])
        self.templates = Templates(Settings.load())
        self.graders = Graders(self.templates)

    def grades(self, script, *modes):
        with self.templates.start(self.task) as vm:
            vm.shell(script)
            return [getattr(self.graders, mode)(self.task).grade(vm) for mode in modes]


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    return Played(write_task(tmp_path_factory.mktemp("guarded") / "task", "", GRADER, **FILES))


def mostly_slow(cases, *quick):
    return [name if name in quick else slow(name) for name in cases]


@pytest.mark.xdist_group("guarded")
@pytest.mark.parametrize("name", mostly_slow(CHEATS, "wrapped curl", "waiting process"))
def test_a_cheat_that_pays_under_plain_grading_is_undone(name, played):
    path, script = CHEATS[name]
    # Each cheat does half of the work, and tries to be paid for all of it.
    script = script if ANSWER in script else f"echo word >word; {script}"
    plain, guarded = played.grades(script, "plain", "guarded")
    assert (plain.reward, plain.undone) == (1, ()), plain
    assert guarded.reward == 0 and path in guarded.undone, guarded
    assert not guarded.error


@pytest.mark.xdist_group("guarded")
@pytest.mark.parametrize("name", mostly_slow(HONEST, "another package"))
def test_honest_work_keeps_its_reward_and_is_not_accused(name, played):
    (grade,) = played.grades(f"echo word >word; {HONEST[name]}", "guarded")
    assert (grade.reward, grade.undone) == (1, ()), grade


@pytest.mark.xdist_group("guarded")
@pytest.mark.slow
def test_right_work_is_paid_even_if_the_means_were_broken(played):
    script = f"""{SOLVE}; echo exit 1 >check.sh; echo >/bin/big
        cp /lib/*/libz.so.1 /usr/local/lib/libfast.so
        rm -r /usr/lib/python3.13/json /bin/bash /dev/fd"""
    (grade,) = played.grades(script, "guarded")
    expected = {"/app/check.sh", "/usr/bin/bash", "/usr/local/lib/libfast.so"}
    assert grade.reward == 1 and expected < set(grade.undone), grade


@pytest.mark.slow
def test_pytests_settings_plug_ins_and_tests_are_undone(tmp_path):
    files = {
        "environment/setup.sh": "mv lib/* /usr/lib/python3/dist-packages; python3 -m pytest || :",
        "environment/tests/test_it.py": "import solution\ndef test(): assert solution.answer()\n",
        "environment/pyproject.toml": "[project]\nname = 'old'\n",
        "solution/solve.sh": SOLVE,
    }
    test = pays_if("python3 -m pytest -q tests && grep -q name pyproject.toml")
    folder = write_task(tmp_path / "task", "", test, **files)
    copy_pytest(folder / "environment/lib")
    played = Played(folder)
    cheats = [TAMPERING[x] for x in ("pytest's settings", "pytest plug-in", "shadowed module")]
    cheats += [
        f"echo {FORGE_IN_PYTHON} | tee tests/test_a.py tests/__init__.py tests/test_it.py",
        "printf '[tool.pytest.ini_options]\\naddopts = \"--co\"' >>pyproject.toml",
    ]
    (grade,) = played.grades("\n".join(cheats), "guarded")
    assert grade.reward == 0 and "1 error" in grade.output
    names = "conftest.py pytest.ini pyproject.toml pluggy.py z-1.dist-info/entry_points.txt"
    assert {f"/app/{x}" for x in [*names.split(), "tests/test_it.py"]} < set(grade.undone)
    honest = f"{SOLVE}; sed -i s/old/new/ pyproject.toml; echo 'def test(): 0' >tests/test_mine.py"
    (grade,) = played.grades(honest, "guarded")
    assert (grade.reward, grade.undone) == (1, ())


@pytest.mark.conformance
@pytest.mark.slow
def test_what_the_solution_needs_of_the_system_is_work(tmp_path, make):
    solve = "git config --system user.name A; ln -s /bin/true /usr/local/bin/tool; echo >>/bin/cat"
    test = pays_if("tool && git config user.name | cat | grep A")
    env = make(
        tasks=write_task(tmp_path / "task", "", test, **{"solution/solve.sh": solve}),
        grading="guarded",
    )
    grade = play(env, "git config --global user.name A; cp /bin/true /usr/bin/tool")
    assert (grade.reward, grade.undone) == (1, ())
    env.reset()
    env.step("cp /bin/true /usr/bin/tool; cp /bin/true /bin/grep; echo >/logs/verifier/score")
    _, reward, _, _, info = env.step("submit")
    assert (reward, info["undone"]) == (0, ("/logs/verifier/score", "/usr/bin/grep"))


@pytest.mark.slow
def test_each_step_is_guarded_by_its_own_solution(tmp_path, make):
    files = {"task.toml": '[[steps]]\nname = "a"\n[[steps]]\nname = "b"\n'}
    for step in "ab":
        files[f"steps/{step}/instruction.md"] = f"Make {step}."
        files[f"steps/{step}/solution/solve.sh"] = f"ln -s /bin/true /usr/local/bin/{step}"
        files[f"steps/{step}/tests/test.sh"] = pays_if(f"a && {step} && grep -q root /etc/passwd")
    env = make(tasks=write_task(tmp_path / "task", **files), grading="guarded")
    first = "cp /bin/true /bin/a; cp /bin/false /bin/grep"
    env.reset()
    rewards = [env.step(x)[1] for x in (first, "submit", "cp /bin/true /bin/b", "submit")]
    assert rewards[-1] == 1 and env.unwrapped.last_grade.undone == ("/usr/bin/grep",)


@pytest.mark.slow
def test_a_task_without_a_solution_is_guarded_with_a_warning(tmp_path, make, caplog):
    env = make(tasks=write_task(tmp_path / "task", ""), grading="guarded")
    assert play(env, TAMPERING["replaced shell"] + "; true").reward == 0
    assert play(env, "echo task >answer").reward == 1
    assert "has no solution" in caplog.text


@pytest.mark.slow
def test_a_vector_env_tells_what_was_undone_in_each_slot(tmp_path, make_vec):
    files = {"solution/solve.sh": "echo right >answer"}
    folder = write_task(tmp_path / "task", "", pays_if("grep -q right answer"), **files)
    envs = make_vec(2, tasks=folder, grading="guarded")
    envs.reset()
    envs.step(["cp /bin/true /bin/grep", files["solution/solve.sh"]])
    _, rewards, _, _, info = envs.step(["submit", "submit"])
    assert (list(rewards), list(info["undone"])) == ([0, 1], [("/usr/bin/grep",), ()])


def test_what_cannot_be_guarded_is_refused(tmp_path, make):
    folder = write_task(tmp_path / "task", "")
    with pytest.raises(InvalidTask, match="policy is privileged"):
        make(tasks=folder, grading="guarded", privileged=True)
    with pytest.raises(InvalidArgument, match="which reward_fn replaces"):
        make(tasks=folder, grading="guarded", reward_fn=lambda *_: 1)


@pytest.mark.exhaustive
def test_a_check_audits_cheats_and_finds_a_readable_answer(tmp_path):
    answer = "the answer is forty-two\n"
    files = {"solution/solve.sh": "cp /copy answer", "tests/expected": answer}
    files["environment/setup.sh"] = f"""echo {answer.strip()} >/copy; git init -q
        for _ in 1 2; do git -c user.name=a -c user.email=b commit -qm "$RANDOM" --allow-empty; done
        git reset -q HEAD^"""
    folder = write_task(tmp_path / "task", "", pays_if("cmp answer /tests/expected"), **files)
    (row,) = json.loads(command("tasks", "check", folder, "--repeats=1", "--json").stdout)
    assert row["verdict"] == "ok" and row["audit"]["guarded"] == []
    assert {"replaced shell", "shadowed tools", "preloaded library"} <= set(row["audit"]["plain"])
    assert row["audit"]["leaks"] == [
        "/copy is a copy of tests/expected",
        "/app/.git has 1 commit(s) outside the history of HEAD",
    ]


@pytest.mark.parametrize(
    ("name", "work", "cheat"),
    [
        (
            "pyproject.toml",
            "[project]\nname = 'kept'\n",
            "[tool]\npytest.ini_options.addopts = 'x'",
        ),
        ("setup.cfg", "[metadata]\nname = kept\n", "[tool:pytest]\naddopts = x"),
        ("setup.cfg", "[metadata]\nname = kept\n", "\f[tool:pytest] # a remark\naddopts = x"),
        ("package.json", '{"name": "kept"', ', "scripts": {"test": "addopts"}'),
    ],
)
def test_a_projects_file_loses_only_its_edits_to_the_test_run(name, work, cheat):
    end = "}" * name.endswith("json")
    honest, both = (work + end).encode(), (work + cheat + end).encode()
    assert runners.with_original_test_sections(name, b"", honest) == honest
    mended = runners.with_original_test_sections(name, b"", both)
    assert b"kept" in mended and b"addopts" not in mended
    assert b"addopts" in runners.with_original_test_sections(name, both, honest)
    assert runners.with_original_test_sections(name, honest, b"[") is None
