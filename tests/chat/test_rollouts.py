import asyncio
import itertools
import os
import signal

import gymnasium as gym
import pytest

from agentenv_gym import AgentVectorEnv, HostError, InvalidArgument, Task, chat_rollouts
from agentenv_gym.chat.run_folder import RunFolder
from tests.model_server import calls, says
from tests.support import SHELL, History, own_snapshots, pays_if


def block(command):
    return f"```bash\n{command}\n```"


def texts(transcript):
    return [message["content"] for message in transcript.messages]


@pytest.fixture
def envs(make_vec):
    return make_vec(2, max_steps=4, autoreset_mode="Disabled")


def test_a_group_branches_at_each_chosen_turn_with_its_vm_and_its_transcript(envs, tmp_path):
    numbers, before = itertools.count(), own_snapshots()

    async def policy(transcript):
        script = f"path+=/{next(numbers)}; echo $path; echo {transcript.task_id} >answer"
        transcript.messages.clear()
        return block(script) if transcript.turns < 3 else "Done."

    (group,) = chat_rollouts(envs, policy, ["beta"], branches={1: 2, 2: 2}, run_folder=tmp_path)
    assert [len({texts(each)[place] for each in group}) for place in (3, 5, 7)] == [1, 2, 4]
    for each in group:
        system, instruction, *rest = texts(each)
        assert "```bash" in system and instruction == "Write beta to /app/answer."
        own = "".join(text.partition("+=")[2].partition(";")[0] for text in rest[::2])
        assert rest[-2:] == [f"{own}\n", "Done."]
        assert (each.reward, each.ending, each.turns, each.commands) == (1, "submitted", 4, 3)
    by_id = {each.id: each for each in group}
    assert sorted(each.forked_at for each in group) == [0, 1, 2, 2]
    for fork in group[1:]:
        shared = 2 + 2 * fork.forked_at
        assert fork.messages[:shared] == by_id[fork.parent].messages[:shared]
    assert [x.to_json() for x in RunFolder(tmp_path).transcripts()] == [x.to_json() for x in group]
    assert own_snapshots() == before


@pytest.mark.slow
def test_generation_overlaps_on_the_callers_loop_and_a_slow_command_holds_up_no_other(envs):
    async def main():
        both = asyncio.Barrier(2)

        async def policy(transcript):
            if transcript.turns:
                return says("Done.")[1]
            await both.wait()
            return calls("sleep 999" if transcript.task_id == "alpha" else "echo beta >answer")[1]

        async for (first,) in chat_rollouts(envs, policy, ["alpha", "beta"], commands="tools"):
            envs.close()
            return first

    first = asyncio.run(main())
    assert (first.task_id, first.reward, first.prompt_tokens) == ("beta", 1, 200)
    assert first.messages[3] == {"role": "tool", "tool_call_id": "call-1", "content": "(no output)"}


@pytest.mark.slow
def test_each_ending_keeps_the_reward_of_the_work_and_a_lost_episode_has_none(envs):
    def play(*replies):
        def policy(transcript):
            reply = [block("echo alpha >answer"), *replies][transcript.turns]
            if isinstance(reply, Exception):
                raise reply
            return reply

        ((episode,),) = chat_rollouts(envs, policy, ["alpha"], system="")
        assert episode.messages[0]["role"] == "user"
        return episode.ending, episode.reward

    assert play(None) == ("context_full", 1)
    assert play(*["```unclosed"] * 3) == ("step_limit", 1)
    assert play(block("submit") + "\n" + block("rm answer")) == ("submitted", 1)
    assert play(HostError("the server is down")) == ("model_error", None)
    with pytest.raises(ZeroDivisionError):
        play(ZeroDivisionError())
    with pytest.raises(InvalidArgument, match="must return a text"):
        play(7)
    assert play(*[block("true")] * 3) == ("step_limit", 1)


@pytest.mark.slow
def test_wrappers_shape_the_reward_steps_follow_and_a_killed_vm_gives_none(ray_running, closing):
    files = {f"steps/{x}/tests/test.sh": pays_if(f"test -e {x}") for x in ("one", "two")}
    files["steps/two/instruction.md"] = "Make two."
    task = Task(
        "both", "Make one.", config={"steps": [{"name": "one"}, {"name": "two"}]}, files=files
    )

    def env_fn():
        return History(gym.wrappers.TransformReward(gym.make(SHELL, tasks=task), lambda x: x - 1))

    envs = closing(AgentVectorEnv(env_fn, 1, autoreset_mode="Disabled"))
    replies = [block("touch one"), "Done.", block("touch two"), "Done."]
    ((episode,),) = chat_rollouts(envs, lambda seen: replies[seen.turns], 1)
    assert (episode.reward, texts(episode)[5]) == (1 - 4, "2:Make two.")

    def killing(transcript):
        os.kill(envs.call("pids")[0][1], signal.SIGKILL)
        return "Done."

    ((episode,),) = chat_rollouts(envs, killing, 1)
    assert (episode.ending, episode.reward) == ("env_error", None)


def test_mistakes_are_refused_before_anything_is_played(envs, make_vec):
    for mistake, cause in [
        ({"groups": "alpha"}, "a list of tasks"),
        ({"branches": {1: 0}}, "branches"),
        ({"commands": "xml"}, "'fenced' or 'tools'"),
        ({"policy": "gpt"}, "must be a function"),
        ({"envs": make_vec(1)}, "DISABLED"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            chat_rollouts(**{"envs": envs, "policy": print, "groups": 1} | mistake)
