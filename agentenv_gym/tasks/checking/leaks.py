"""Looking for a task's answer in the files that its policy starts with."""

import hashlib
from collections.abc import Iterator

from agentenv_gym.guest.constants import SPARE_SHELL
from agentenv_gym.host.text import encodable
from agentenv_gym.tasks.format.spec import TaskSpec
from agentenv_gym.tasks.templates import Templates

# Smaller files are equal by chance.
_MIN_BYTES = 16
_MAX_SIZES, _MAX_LEAKS = 2000, 50
_SECONDS, _OUTPUT_BYTES = 1800.0, 16 << 20
# The guest's own busybox runs this, since an image need not have these programs.
_SEARCH = r"""
find / -xdev -type f \( {sizes} \) -exec sha256sum {{}} + 2>/dev/null
find / -xdev -name .git -prune 2>/dev/null | while read -r found; do
    git() {{ command git -c safe.directory='*' --git-dir="$found" "$@" 2>/dev/null; }}
    all=$(git cat-file --batch-all-objects --batch-check | grep -c ' commit ')
    echo "commits $((all - $(git rev-list --count HEAD || echo 0))) $found"
done
"""


def find(task: TaskSpec, templates: Templates) -> list[str]:
    """Describe each copy of a test or solution file, and each repository with further commits."""
    secrets = {digest: (name, size) for name, size, digest in _secret_files(task)}
    sizes = sorted({size for _, size in secrets.values()})[:_MAX_SIZES]
    script = _SEARCH.format(sizes=" -o ".join(f"-size {x}c" for x in sizes) or "-size -0c")
    with templates.start(task) as vm, vm.using() as machine:
        argv = [SPARE_SHELL, "-c", script]
        lines = machine.guest.run_program(argv, _SECONDS, _OUTPUT_BYTES).output.splitlines()
    leaks = []
    for first, *rest in (line.split(None, 2) for line in lines if line.strip()):
        if first in secrets:
            leaks.append(f"{' '.join(rest)} is a copy of {secrets[first][0]}")
        elif first == "commits" and len(rest) == 2 and rest[0].isdecimal() and int(rest[0]):
            leaks.append(f"{rest[1]} has {rest[0]} commit(s) outside the history of HEAD")
    return [encodable(leak) for leak in leaks[:_MAX_LEAKS]]


def _secret_files(task: TaskSpec) -> Iterator[tuple[str, int, str]]:
    """Yield the path in the task, the size and the SHA-256 of each test and solution file."""
    for step in task.each_step():
        folders = step.test_folders | {step.solution_folder: step.files(step.solution_folder)}
        for folder, files in folders.items():
            for entry in files.entries:
                name = f"{folder}/{entry.path}"
                if entry.digest:
                    yield name, (task.folder / name).stat().st_size, entry.digest
                elif len(entry.data) >= _MIN_BYTES:
                    yield name, len(entry.data), hashlib.sha256(entry.data).hexdigest()
