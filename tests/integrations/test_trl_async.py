"""The rollout worker of `AsyncGRPOTrainer`, in its own process. A script stands in for vLLM."""

import itertools
import math
import os
import queue
import signal
from contextlib import suppress

import pytest
from accelerate import PartialState
from transformers import AutoTokenizer
from trl import AsyncGRPOConfig
from trl.trainer.async_grpo_trainer import AsyncRolloutWorker

from agentenv_gym.integrations.trl import RolloutLoop, environment_factory, task_dataset
from tests.integrations.tiny_model import AFTER_TOOL, CALLS, END
from tests.model_server import serving
from tests.support import vmm_pid


def bonus(completions, **_):
    return [0.25] * len(completions)


class LosesTheFirst(RolloutLoop):
    """Kills the VM of the first rollout, which then ends before the rest of its group."""

    has_killed = False

    async def generate_one(self, prompt, tools, group_id=0):
        if not self.has_killed:
            self.has_killed = True
            os.kill(vmm_pid(tools[0].__self__.sandbox), signal.SIGKILL)
        return await super().generate_one(prompt, tools, group_id)


def test_a_lost_rollout_has_no_advantage_beside_a_second_reward(tiny_model, tasks, closing):
    PartialState(cpu=True)
    tokenizer, numbers = AutoTokenizer.from_pretrained(tiny_model), itertools.count()

    def vllm(request, _):
        has_called = tokenizer.decode(request["prompt"]).endswith(AFTER_TOOL)
        words = [END] if has_called else [CALLS[next(numbers) % 4 == 3], END]
        ids = tokenizer.convert_tokens_to_ids(words)
        return 200, {
            "choices": [{"token_ids": ids, "logprobs": {"token_logprobs": [-1] * len(ids)}}]
        }

    factory = closing(environment_factory(tasks))
    # The trainer makes one too, to look at its tools.
    factory().reset(task="alpha")
    with serving(vllm) as url:
        server = {"vllm_server_base_url": url.removesuffix("/v1"), "max_concurrent_rollouts": 4}
        worker = AsyncRolloutWorker(
            AsyncGRPOConfig(
                num_generations=4, score_centering=False, use_cpu=True, bf16=False, **server
            ),
            loop_cls=LosesTheFirst,
            model_name="tiny",
            dataset=task_dataset(tasks / "alpha"),
            reward_funcs=[bonus],
            processing_class=tokenizer,
            eos_token_ids=[tokenizer.eos_token_id],
            environment_factory=factory,
        )
        worker.start()
        try:
            samples = []
            while len(samples) < 4:
                worker.check_health(300)
                with suppress(queue.Empty):
                    samples.append(worker.rollout_buffer.get(timeout=1))
        finally:
            worker.stop()
    rewards = [sample.metrics["reward_trained"] for sample in samples]
    known = [reward for reward in rewards if not math.isnan(reward)]
    assert sorted(known) == [0.25, 1.25, 1.25]
    expected = {0.25: -math.sqrt(2), 1.25: math.sqrt(0.5)}
    assert [x.advantage for x in samples] == pytest.approx([expected.get(x, 0) for x in rewards])
