import datasets
import pytest
from trl import SFTConfig, SFTTrainer

from agentenv_gym import Transcript
from agentenv_gym.chat.commands import Fenced, ToolCalls
from agentenv_gym.chat.run_folder import Run, RunFolder
from tests.model_server import calls, says


def played(style, answer, **fields):
    reply = {"role": "assistant", "content": ""} | {
        name: value for name, value in answer[1]["choices"][0]["message"].items() if value
    }
    reading = style.read(reply, is_cut_off=False)
    messages = [{"role": "user", "content": "Go."}, reading.message]
    if reading.commands or reading.problem:
        messages += style.answer(reading, ["the output"])
    return Transcript(task_id="a", messages=messages, tools=style.tools, **fields)


@pytest.mark.parametrize(
    ("style", "answer", "shown"),
    [
        (ToolCalls(), calls("ls -l"), '"arguments": {"command": "ls -l"}'),
        (Fenced(), says("```bash\nls -l\n```", reasoning_content="Hm."), "```bash\nls -l"),
    ],
)
def test_a_run_loads_and_trains_as_it_is(style, answer, shown, tiny_model, tmp_path):
    # The library guesses the columns' types from its first chunk, which has the plainest episodes.
    plain = played(style, says("Done."), reward=0, grader_output="x" * 100_000)
    late = {"rewards": {"reward": 0.5, "style": 1}, "undone": ["/bin/sh"], "error": "an error"}
    varied = [
        played(style, answer, reward=0.5, **late),
        played(ToolCalls(), calls(None, "{"), reward=0),
    ]
    with RunFolder(tmp_path / "run").writing(Run()) as folder:
        folder.add(*[plain] * 120, *varied[: 1 + bool(style.tools)], Transcript(task_id="lost"))
    path = str(tmp_path / "run/transcripts.jsonl")
    dataset = datasets.load_dataset("json", data_files=path, split="train", cache_dir=tmp_path)
    assert Transcript(**dataset[120]).model_dump(include=set(late)) == late
    config = SFTConfig(max_steps=1, max_length=None, use_cpu=True, bf16=False)
    trainer = SFTTrainer(tiny_model, args=config, train_dataset=dataset)
    text = trainer.processing_class.decode(trainer.train_dataset[120]["input_ids"])
    assert shown in text and "the output" in text and ("<tools>" in text) == bool(style.tools)
    assert trainer.train().training_loss > 0
