import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import ROOT, exhaustive

NOTEBOOKS = [
    exhaustive(path) if path.stem in ("ppo", "throughput-and-cost") else path
    for path in sorted(ROOT.glob("notebooks/*.ipynb"))
]
SHORT = {
    "grpo": "STEPS = TRAINING_FILES = HELD_OUT_FILES = 1",
    "ppo": "RANDOM_EPISODES = EPISODES_PER_BATCH = SB3_BATCHES = RLLIB_BATCHES = 2",
    "throughput-and-cost": "SIZES, SECONDS, ROUNDS, THINK_SECONDS = [2], 2, 1, 1",
    "tree-search": "PREFIX_STEPS, ROUNDS = 2, 1",
}
RESULTS = {
    "grpo": "Held-out reward: ",
    "ppo": "A random policy wins",
    "quick-start": "array([0., 1.])",
    "throughput-and-cost": "by request",
    "tree-search": "('connect', 'scan', 'get', 'save')",
}


def shown(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    return "".join(x.get("text") or x.get("data", {}).get("text/plain", "") for x in outputs)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_is_saved_with_its_outputs_and_runs(path, tiny_model):
    notebook = nbformat.read(path, as_version=4)
    assert RESULTS[path.stem] in shown(notebook)
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", ()):
            cell.source += f"\nMODEL = {tiny_model!r}\n{SHORT[path.stem]}"
    assert RESULTS[path.stem] in shown(NotebookClient(notebook).execute())
