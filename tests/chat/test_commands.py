import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentenv_gym import InvalidArgument, Transcript
from agentenv_gym.chat.commands import Fenced, ToolCalls

PROBLEM = "a problem"


def read(style, content="", is_cut_off=False, **more):
    reading = style.read({"role": "assistant", "content": content, **more}, is_cut_off=is_cut_off)
    return PROBLEM if reading.problem else reading.commands


def call(arguments, name="bash"):
    return {"function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Look first.\n```bash\nls\n```", ["ls"]),
        ("```BASH \r\ncd /\r\nls\r\n```\r\n", ["cd /\nls"]),
        ("```sh\none\n```\nThen:\n~~~shell\ntwo\n~~~\nDone.", ["one", "two"]),
        ("1. Run:\n   ```bash\n   cat <<E\n     a\n   E\n   ```", ["cat <<E\n  a\nE"]),
        ("```bash\nprintf 'a\\tb'\n\tx\n\n```", ["printf 'a\\tb'\n\tx\n"]),
        ("````bash\ncat <<E\n```\nE\n````", ["cat <<E\n```\nE"]),
        ("```python\nprint(1)\n```\n```bash\nls\n```", ["ls"]),
        ("<think>\n```bash\nrm x\n```\n</think>\n```bash\nls\n```", ["ls"]),
        ("```bash\nrm x\n```\n</think>\nDone.", []),
        ("```bash\ngrep '</think>' log\n```", ["grep '</think>' log"]),
        ("It is done: `ls` shows the file.", []),
        ("", []),
        ("```bash\nrm -r /app/half", PROBLEM),
        ("```bash\nrm -r /app/half\n", PROBLEM),
        ("```bash\ncat <<E\n```python\nx\n```\nE\n```", PROBLEM),
        ("Run ```ls``` now.", PROBLEM),
        ("```\nls\n```", PROBLEM),
    ],
)
def test_only_whole_shell_blocks_are_run_and_a_near_miss_is_no_submission(reply, expected):
    assert read(Fenced(), reply) == expected


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ({"tool_calls": [call('{"command": "a"}'), call({"command": "b"})]}, ["a", "b"]),
        ({"tool_calls": [call('{"command": "a\nb", "why": 1}')]}, ["a\nb"]),
        ({"content": "I ran:\n```bash\nrm answer\n```"}, []),
        ({"tool_calls": [call('{"command": "a"}'), call('{"command": "b')]}, PROBLEM),
        ({"tool_calls": [call('{"cmd": "a"}')]}, PROBLEM),
        ({"tool_calls": [call('{"command": ["a"]}')]}, PROBLEM),
        ({"tool_calls": [call('{"command": "a"}', name="python")]}, PROBLEM),
        ({"content": '<tool_call>{"name": "bash", '}, PROBLEM),
    ],
)
def test_tool_calls_run_only_if_all_are_sound(message, expected):
    assert read(ToolCalls(), **message) == expected


def test_a_reply_that_was_cut_off_neither_submits_nor_runs_half_a_command():
    assert read(Fenced(), "Let me thi", is_cut_off=True) == PROBLEM
    assert read(Fenced(), "```bash\nls\n```\nThis wi", is_cut_off=True) == ["ls"]
    assert read(ToolCalls(), is_cut_off=True, tool_calls=[call({"command": "rm /"})]) == PROBLEM


def test_a_tool_call_where_blocks_are_expected_is_the_callers_mistake():
    with pytest.raises(InvalidArgument, match='commands="tools"'):
        read(Fenced(), tool_calls=[call({"command": "ls"})])


ANYTHING = st.recursive(
    st.none() | st.integers() | st.text(st.characters(exclude_categories=()), max_size=9),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["function", "arguments", "name", "id", "command"]), inner
        )
    ),
    max_leaves=8,
)


@given(st.lists(ANYTHING | ANYTHING.map(call), min_size=1, max_size=3))
def test_any_call_is_answered_and_leaves_a_conversation_that_can_be_saved(calls):
    style = ToolCalls()
    reading = style.read(
        {"role": "assistant", "content": "", "tool_calls": calls}, is_cut_off=False
    )
    messages = [reading.message, *style.answer(reading, reading.commands)]
    saved = json.loads(Transcript(task_id="a", messages=messages).to_json().encode())["messages"]
    assert [x["id"] for x in saved[0]["tool_calls"]] == [x["tool_call_id"] for x in saved[1:]]
    assert all(isinstance(x["function"]["arguments"], dict) for x in saved[0]["tool_calls"])
