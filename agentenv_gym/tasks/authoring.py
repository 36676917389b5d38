"""Writing task folders: a new one to start from, and those of HumanEval."""

import gzip
import importlib.metadata
import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from agentenv_gym.errors import InvalidArgument, SetupError

KITS = Path(__file__).parent / "kits"
_HUMANEVAL_INSTRUCTION = """\
Finish the function `{entry_point}` in `/app/solution.py`:

```python
{code}
```

It may use the standard library, and must return plain values such as numbers, strings and lists.
"""
_HUMANEVAL_TOML = """\
schema_version = "1.4"
artifacts = ["/app/solution.py"]

[metadata]
source = "{task_id}, from OpenAI's human-eval. See the LICENSE beside this folder."

[verifier]
environment_mode = "separate"
timeout_sec = 120
env = {{ ENTRY_POINT = "{entry_point}" }}

[environment]
network_mode = "no-network"
"""


def new_task(target: Path) -> None:
    """Write a small task that passes its check."""
    with creating(target) as folder:
        _copy_kit("new", folder)


def import_humaneval(target: Path) -> int:
    """Write a task for each problem in the `human-eval` package, and return how many."""
    try:
        package = importlib.metadata.distribution("human-eval")
    except importlib.metadata.PackageNotFoundError:
        raise SetupError("HumanEval's data is missing. Run: pip install human-eval") from None
    data = Path(str(package.locate_file("human_eval/data/HumanEval.jsonl.gz"))).read_bytes()
    problems = [json.loads(line) for line in gzip.decompress(data).splitlines() if line.strip()]
    with creating(target) as folder:
        (folder / "LICENSE").write_text(package.read_text("LICENSE") or "")
        for problem in problems:
            number = int(problem["task_id"].rpartition("/")[2])
            _write_problem(problem, folder / f"humaneval-{number:03}")
    return len(problems)


def _write_problem(problem: dict[str, str], folder: Path) -> None:
    start, solved = problem["prompt"], problem["prompt"] + problem["canonical_solution"]
    texts = {
        "task.toml": _HUMANEVAL_TOML.format(**problem),
        "instruction.md": _HUMANEVAL_INSTRUCTION.format(code=start.strip(), **problem),
        "environment/solution.py": start,
        "solution/solve.sh": f"cat >/app/solution.py <<'END_OF_FILE'\n{solved}\nEND_OF_FILE\n",
        # Some tests call the problem's own functions, which must not be the policy's.
        "tests/check.py": f"{solved}\n{problem['test']}",
    }
    _copy_kit("humaneval", folder)
    write_texts(folder, texts)


def write_texts(folder: Path, texts: Mapping[str, str]) -> None:
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8", errors="replace")


def _copy_kit(name: str, folder: Path) -> None:
    compiled = shutil.ignore_patterns("__pycache__")
    shutil.copytree(KITS / name, folder, ignore=compiled, dirs_exist_ok=True)


@contextmanager
def creating(target: Path) -> Iterator[Path]:
    """Yield a folder that becomes `target` once it is whole. Nothing is ever overwritten."""
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InvalidArgument(f"{target} exists already")
        target.absolute().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=target.absolute().parent) as work:
            Path(work, "new").mkdir()
            yield Path(work, "new")
            Path(work, "new").replace(target)
    except OSError as error:
        raise InvalidArgument(f"cannot write {target}: {error}") from error
