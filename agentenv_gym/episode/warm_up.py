"""The exercises that warm a standby VM up.

Code is slow the first time that a restored VM runs it: an emulator has to translate it, and on KVM
its pages have to be mapped. So a standby runs common programs ahead, in a container of its own.
That shares the kernel and the image with the main one, but no file, process, cgroup or network.

An exercise is short, because a VM that is needed waits for the one that has begun.
"""

import re
import stat
from collections.abc import Callable, Iterator
from functools import partial

from agentenv_gym.guest.parts import Part
from agentenv_gym.sandbox.vm import trees
from agentenv_gym.sandbox.vm.client import GuestClient
from agentenv_gym.tasks import scripts
from agentenv_gym.tasks.format.spec import TaskSpec
from agentenv_gym.tasks.grading.grader import TEST

Exercise = Callable[[GuestClient], object]

_SECONDS, _OUTPUT_BYTES = 5.0, 4096
_MAX_SCANNED_CHARACTERS = 1 << 16

_COMMON_STEPS = (
    "echo x",
    "ls; ls -la /",
    'echo "b a" >file; cat file | grep a | head -n 1 | wc -l; x=$(pwd); cd "$x"',
    "sed -i s/a/b/ file; find . -type f | sort",
)
_TEST_SCRIPT = b"""\
export LC_ALL=C
report() { printf '%s\\n' "$1" >result; }
if [ -f lines ] && read -r line <lines; then report "$(cat lines)"; fi
[[ $line == b* ]] && (( 1 + 1 )) || exit 1
"""
# How to exercise each of the most common programs. They have the file `lines` to work on.
_PROGRAMS = {
    "awk": "awk '{ n += length($1) } END { print n }' lines",
    "chmod": "chmod 644 lines",
    "chown": "chown 0:0 lines",
    "cmp": "cmp lines lines",
    "cp": "cp -a lines copy",
    "diff": "diff lines test.sh",
    "find": "find . -type f -printf '%p %m\\n'",
    "git": "git init -q; git add lines; git status; git log; rm -r .git",
    "grep": "grep -cE 'a|b+' lines",
    "head": "head -c 9 lines",
    "jq": "echo '{}' | jq .a",
    "mktemp": "rmdir $(mktemp -d)",
    "pytest": "python3 -I -c 'import pytest'",
    "python3": 'python3 -I -c \'import json, re; print(json.loads(re.sub("x", "[1.5]", "x")))\'',
    "sed": "sed -E 's/a+/b/' lines",
    "setpriv": "setpriv --reuid=65534 --regid=65534 --clear-groups env -i true",
    "sha256sum": "sha256sum lines",
    "sort": "sort lines | uniq -c",
    "tar": "tar -czf archive lines; tar -xzf archive",
    "timeout": "timeout 5 true",
    "tr": "tr a b <lines",
    "wc": "wc -l lines",
}


def for_policy(task: TaskSpec) -> Iterator[Exercise]:
    """Yield the exercises for a policy's VM, with the programs that its instruction names.

    They take nothing from the task's tests or solution, since a program's speed would betray it.
    """
    for script in _COMMON_STEPS:
        yield partial(_step, script)
    yield _move_files
    # An instruction speaks of Git and Python, and not of their commands.
    yield from _programs_in(re.sub(r"python\b", "python3", task.instruction.lower()))
    if not task.config.verifier.is_separate:
        # Its tests will run in this VMM too.
        yield _run_a_test


def for_grader(task: TaskSpec) -> Iterator[Exercise]:
    """Yield the exercises for a separate grader's VM, with the programs that its script names.

    The task's own tests are not run, since they may take long, or have effects outside the VM.
    """
    yield _move_files
    yield _run_a_test
    if script := task.tests.find(TEST):
        yield from _programs_in(script.data.decode(errors="replace"))


def _programs_in(text: str) -> Iterator[Exercise]:
    for name in dict.fromkeys(re.findall(r"\w+", text[:_MAX_SCANNED_CHARACTERS])):
        if name in _PROGRAMS:
            yield partial(_run, _PROGRAMS[name])


def _step(script: str, container: GuestClient) -> None:
    container.run_in_shell(script.encode(), _SECONDS, _OUTPUT_BYTES)


def _run(script: str, container: GuestClient) -> None:
    scripts.run(container, script, _SECONDS, scripts.ROOT_USER)


def _move_files(container: GuestClient) -> None:
    """Make the requests that collect and deliver artifacts, and that read a reward."""
    files = {"lines": b"b a\na b\n", TEST: _TEST_SCRIPT}
    parts = [Part(name, stat.S_IFREG | 0o755, data, len(data)) for name, data in files.items()]
    for top in "removed", ".":
        container.write_tree(top, [trees.folder(0o755), *parts])
    list(container.read_tree("removed"))
    container.list_tree("removed", len(files) + 1)
    container.read_file("lines")
    container.remove("removed")


def _run_a_test(container: GuestClient) -> None:
    container.counters()
    _run(f"exec >>log 2>&1; {scripts.command_for(TEST, b'#!/bin/bash')}", container)
