import asyncio
from contextlib import aclosing

import pytest

from agentenv_gym import HostError, InvalidArgument, Transcript
from agentenv_gym.evaluation.endpoint import Endpoint
from tests.model_server import refuses, says, serving
from tests.support import free_port

KEY = "key-that-must-stay-hidden"


def ask(url, times=1):
    async def main():
        async with aclosing(Endpoint(url, KEY, "m", {}, timeout=60, retries=0)) as endpoint:
            return [await endpoint(Transcript(task_id="a")) for _ in range(times)][-1]

    return asyncio.run(main())


def last_of(*answers):
    left = list(answers)
    with serving(lambda *_: left.pop(0)) as url:
        return ask(url, len(answers))


@pytest.mark.parametrize(
    "said",
    [
        "This model's maximum context length is 8192 tokens.",
        "request (9000 tokens) exceeds the available context size (8192 tokens)",
        "The prompt (length 9000) is longer than the maximum model length of 8192.",
        "prompt is too long: 9000 tokens > 8192 maximum",
    ],
)
def test_a_full_context_is_told_from_a_fault(said):
    assert last_of(refuses(400, said)) is None
    for status in 429, 500:
        with pytest.raises(HostError):
            last_of(refuses(status, said))


def test_a_call_that_the_server_cannot_parse_is_the_models_mistake():
    reply = last_of(refuses(500, "Failed to parse tool call arguments as JSON"))
    assert reply["tool_calls"][0]["function"]["arguments"] == ""


@pytest.mark.parametrize(
    "answer",
    [
        refuses(503, f"busy, {KEY}"),
        refuses(400, "this request alone is refused"),
        (200, {"error": f"upstream failed for {KEY}"}),
        (200, {"choices": []}),
        (200, "<html>"),
        says("half an ans", "abort"),
    ],
)
def test_a_bad_answer_loses_one_episode_and_never_repeats_the_key(answer):
    with pytest.raises(HostError, match="the model's server at http") as raised:
        last_of(says("Hello."), answer)
    assert KEY not in str(raised.value)


@pytest.mark.parametrize(
    ("status", "advice"), [(401, "Check the key"), (404, "Check --model"), (400, "fenced")]
)
def test_a_first_request_that_is_refused_ends_the_run_with_advice(status, advice):
    with pytest.raises(InvalidArgument, match=advice) as raised:
        last_of(refuses(status, f"no, {KEY}"))
    assert KEY not in str(raised.value)


def test_a_wrong_address_is_named_without_its_password():
    with pytest.raises(HostError, match=r"at http://127\.0\.0\.1:\d+/v1 failed: Connection"):
        ask(f"http://me:secret@127.0.0.1:{free_port()}/v1")
    with pytest.raises(InvalidArgument, match="must be a URL"):
        ask("localhost:8000")
