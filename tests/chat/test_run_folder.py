import json

import pytest

from agentenv_gym import InvalidArgument, InvalidState, Transcript
from agentenv_gym.chat.run_folder import Run, RunFolder

RUN = Run(model="m", tasks={"a": "1"}, conditions={"max_steps": 5})
FIRST_FORMAT = (
    '{"format": 1, "id": "1", "task_id": "a", "reward": 1.0, "ending": "submitted", "error": "", '
    '"turns": 1, "commands": 0, "prompt_tokens": 9, "completion_tokens": 2, "seconds": 1.5, '
    '"model_seconds": 0.5, "group": "2", "parent": "", "forked_at": 0, "snapshot": "", "rewards": '
    r'"{\"reward\": 1.0}", "undone": "[]", "grader_output": "ok", "messages": [{"role": "user", '
    '"content": "Go."}, {"role": "assistant", "content": "Done.", "weight": 1}]}'
)


@pytest.fixture
def folder(tmp_path):
    with RunFolder(tmp_path).writing(RUN) as folder:
        folder.add(*(Transcript(task_id="a", reward=x, error="é\u2028") for x in (1, None, 0)))
    return folder


def rewards(folder):
    return [each.reward for each in folder.transcripts()]


def test_a_line_of_the_first_format_opens_whole(folder):
    (folder.path / "transcripts.jsonl").write_text(FIRST_FORMAT)
    assert json.loads(next(folder.transcripts()).to_json()) == json.loads(FIRST_FORMAT)


def test_a_write_that_was_cut_anywhere_loses_only_its_own_episode(folder):
    path = folder.path / "transcripts.jsonl"
    whole = path.read_bytes()
    assert len(whole.decode().splitlines()) == 2
    for end in range(whole.index(b"\n") + 1, len(whole), 7):
        path.write_bytes(whole[:end])
        kept = [1, 0] if end == len(whole) - 1 else [1]
        assert rewards(folder) == [*kept, None]
        with folder.writing(RUN):
            folder.add(Transcript(task_id="a", reward=0.5))
        assert rewards(folder) == [*kept, 0.5, None]


def test_a_file_that_an_editor_saved_reads_the_same(folder):
    path = folder.path / "transcripts.jsonl"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n").rstrip())
    with folder.writing(RUN):
        folder.add(Transcript(task_id="a", reward=0.5))
    assert rewards(folder) == [1, 0, 0.5, None]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "line 1: this is not JSON"),
        ('{"format": 2}', "format 2. Upgrade"),
        ("[]", "not a record of ours"),
        ('{"format": 1, "task_id": "a", "reward": "high"}', "line 1: reward: "),
    ],
)
def test_a_damaged_line_is_named(folder, line, cause):
    (folder.path / "transcripts.jsonl").write_text(f"{line}\n")
    with pytest.raises(InvalidArgument, match=cause):
        rewards(folder)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": "other"}, "in model"),
        ({"tasks": {"a": "edited"}}, "the task a"),
        ({"tasks": {"a": "1", "b": "2"}}, "the task b"),
        ({"conditions": {"max_steps": 6}}, "max_steps"),
    ],
)
def test_episodes_of_another_run_are_never_mixed_in(folder, change, named):
    with pytest.raises(InvalidArgument, match=named), folder.writing(RUN.model_copy(update=change)):
        pass
    assert folder.run() == RUN


def test_one_run_writes_at_a_time_and_k_may_grow(folder):
    with folder.writing(RUN.model_copy(update={"k": 8})):
        assert folder.run().k == 8
        with pytest.raises(InvalidState, match="another run"), RunFolder(folder.path).writing(RUN):
            pass
