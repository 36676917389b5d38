import asyncio
import os
import signal

import psutil
import pytest
from trl import GRPOConfig, GRPOTrainer

from agentenv_gym import InvalidArgument, InvalidState, InvalidTask
from agentenv_gym.integrations.trl import environment_factory, task_dataset
from tests.ray_cluster import two_nodes
from tests.support import eventually, is_running, python, vmm_pid, write_task


def train(model, factory, task, steps=1, group=6, **keywords):
    batch = {
        "num_generations": group,
        "per_device_train_batch_size": 6,
        "max_completion_length": 200,
    }
    config = GRPOConfig(max_steps=steps, logging_steps=1, use_cpu=True, bf16=False, **batch)
    dataset = task_dataset(task).repeat(6 // group)
    trainer = GRPOTrainer(
        model, args=config, train_dataset=dataset, environment_factory=factory, **keywords
    )
    trainer.train()
    return trainer


def bash(environment, *commands):
    async def together():
        return await asyncio.gather(*map(environment.bash, commands))

    return asyncio.run(together())


def test_grpo_steps_on_the_graders_rewards(tiny_model, tasks, closing):
    answers = []

    def look(environments, **_):
        answers.append([each.sandbox.read_file("/app/answer") for each in environments])
        return [0.0] * len(environments)

    factory = closing(environment_factory(tasks))
    trainer = train(tiny_model, factory, tasks / "alpha", steps=2, reward_funcs=look)
    logs = trainer.state.log_history[:2]
    assert [log["rewards/AgentEnv/mean"] for log in logs] == pytest.approx(
        [batch.count(b"alpha\n") / 6 for batch in answers]
    )
    assert any(log["reward_std"] > 0 and log["grad_norm"] > 0 for log in logs)


def test_a_lost_rollout_has_no_advantage_beside_a_second_reward(tiny_model, tasks, closing):
    def second(environments, **_):
        for environment, word in zip(environments, ["alpha"] * 2 + ["beta"] * 4, strict=True):
            environment.sandbox.write_file("/app/answer", word)
        os.kill(vmm_pid(environments[0].sandbox), signal.SIGKILL)
        assert [each.env_error for each in environments] == [True] + [False] * 5
        return [0.25] * 6

    factory = closing(environment_factory(tasks))
    # The batch's other group has the same task, and must not count.
    trainer = train(tiny_model, factory, tasks / "alpha", group=3, reward_funcs=second)
    lost, *others = trainer._logs["advantages"]
    assert lost == pytest.approx(0, abs=1e-5)
    assert others == pytest.approx([1, -1, 0, 0, 0], abs=1e-3)


def test_each_rollout_is_graded_once_and_a_lost_one_borrows_from_none_that_plays_on(tasks, closing):
    graded = []

    def reward_fn(sandbox, task):
        graded.append(sandbox.read_file("/app/answer"))
        return 1.0

    factory = closing(environment_factory(tasks, reward_fn=reward_fn))
    lost, *environments = (factory() for _ in range(9))
    for environment in lost, *environments:
        environment.reset(task="alpha")
    os.kill(vmm_pid(lost.sandbox), signal.SIGKILL)
    assert bash(lost, "ls", "ls") == ["The episode is over."] * 2
    assert lost.get_reward() is None
    for number, environment in enumerate(environments):
        bash(environment, f"printf {number} >answer")
        assert environment.get_reward() == environment.get_reward() == 1.0
    assert graded == [b"%d" % number for number in range(8)]
    lost.reset(task="alpha")
    bash(lost, "touch answer")
    assert lost.get_reward() == 1.0


def test_a_step_runs_on_another_node_whose_death_gives_no_reward(tiny_model, tasks, s3_server):
    answers = []

    def look(environments, **_):
        answers.extend(each.sandbox.read_file("/app/answer") for each in environments)
        return [0.0] * len(environments)

    with (
        two_nodes(driver_has_vmm=False) as nodes,
        environment_factory(tasks, placement="cluster") as factory,
    ):
        log = train(tiny_model, factory, tasks / "alpha", reward_funcs=look).state.log_history[0]
        assert 0 < log["rewards/AgentEnv/mean"] == pytest.approx(answers.count(b"alpha\n") / 6)
        solved = factory()
        solved.reset(task="beta")
        assert bash(solved, "echo beta | tee answer") == ["beta\n"]
        nodes.kill_node(nodes.nodes[1])
        assert (solved.get_reward(), solved.env_error) == (None, True)
        solved.reset(task="beta")
        assert solved.get_reward() is None


def test_calls_keep_their_order_and_say_how_they_ended(tasks, closing):
    environment = closing(environment_factory(tasks, step_timeout=5))()
    environment.reset(task="beta")
    assert bash(environment, "sleep 1; x=beta", "echo $x | tee answer", "echo no; (exit 3)") == [
        "",
        "beta\n",
        "no\nExit code 3.",
    ]
    assert bash(environment, "sleep 99") == ["The command timed out."]
    with pytest.raises(InvalidArgument, match="must be a str"):
        bash(environment, 7)
    assert bash(environment, "submit", "rm answer") == ["The episode is over."] * 2
    assert environment.get_reward() == 1.0


def test_rollouts_overlap(tasks, closing):
    factory = closing(environment_factory(tasks))
    slow, quick = factory(), factory()
    slow.reset(task="alpha")
    quick.reset(task="alpha")

    async def race():
        calls = [asyncio.create_task(x) for x in (slow.bash("sleep 400"), quick.bash("echo 1"))]
        return await next(asyncio.as_completed(calls))

    assert asyncio.run(race()) == "1\n"


def test_the_instruction_is_given_once(tasks, closing):
    environment = closing(environment_factory(tasks))()
    row, instruction = task_dataset(tasks, system="Be brief.")[1], "Write beta to /app/answer."
    assert [message["content"] for message in row["prompt"]] == ["Be brief.", instruction]
    assert environment.reset(**row, self="any column") is None
    assert environment.reset(task="beta", prompt=[{"content": "Go."}]) == f"\n\n{instruction}"
    assert closing(environment_factory(tasks / "beta"))().reset() == instruction


def test_mistakes_stop_the_training(tasks, tmp_path, closing):
    environment = closing(environment_factory(tasks))()
    with pytest.raises(InvalidState, match="call reset"):
        environment.get_reward()
    with pytest.raises(InvalidArgument, match="needs a column 'task'"):
        environment.reset(prompt=[])
    with pytest.raises(InvalidTask, match="Did you mean 'alpha'"):
        environment.reset(task="alpah")
    broken = write_task(tmp_path / "broken", **{"environment/setup.sh": "exit 3"})
    environment = closing(environment_factory(broken))()
    environment.reset()
    with pytest.raises(InvalidTask, match=r"setup\.sh"):
        environment.get_reward()


def test_the_process_exits_in_the_middle_of_a_command_and_leaves_no_vm(tasks):
    code = """
    import asyncio, sys
    from agentenv_gym.integrations.trl import environment_factory
    environment = environment_factory(sys.argv[1])()
    environment.reset(task="alpha")
    print(environment.sandbox._vm.lifecycle._machine.vmm.pid)
    asyncio.run(asyncio.wait_for(environment.bash("sleep 400"), 1))
    """
    with python(code, tasks) as trainer:
        vmm = psutil.Process(int(trainer.stdout.readline()))
        trainer.wait(60)
    assert eventually(lambda: not is_running(vmm.pid))
