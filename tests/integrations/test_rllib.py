from contextlib import suppress

import psutil
import pytest

from tests.support import eventually, exhaustive, is_running, python

TRAINER = """
import sys, ray
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig

mode, manner = sys.argv[1:]
# Under Tune, the algorithm takes a CPU besides its runner's.
ray.init(num_cpus=1 + (manner == "tune"), include_dashboard=False, log_to_driver=False)
config = (
    PPOConfig()
    .environment("agentenv_gym:AgentEnv/Menu-v0")
    .env_runners(num_env_runners=1, num_envs_per_env_runner=2, sample_timeout_s=500)
    .env_runners(gym_env_vectorize_mode=mode)
    .training(train_batch_size_per_learner=6, minibatch_size=6)
)

def report(result):
    free = ray.available_resources().get("CPU", 0)
    print("trained", result["env_runners"]["num_episodes"], free)
    input()

class Report(tune.Callback):
    def on_trial_result(self, result, **_):
        report(result)

if manner == "tune":
    run = tune.RunConfig(stop={"training_iteration": 1}, callbacks=[Report()], verbose=0)
    tune.Tuner("PPO", param_space=config, run_config=run).fit()
else:
    algorithm = config.build_algo()
    report(algorithm.train())
    algorithm.stop()
print("stopped")
input()
"""


def line_from(process, beginning):
    return next(line for line in process.stdout if line.startswith(beginning)).split()[1:]


@pytest.mark.parametrize(
    ("mode", "manner"),
    [
        exhaustive("sync", "stop"),
        ("vector_entry_point", "tune"),
        exhaustive("vector_entry_point", "kill"),
    ],
)
def test_runners_that_hold_every_cpu_train_and_leave_no_vm(mode, manner):
    family = []
    with python(TRAINER, mode, manner) as trainer:
        try:
            assert list(map(float, line_from(trainer, "trained"))) == [2, 0]
            family = psutil.Process(trainer.pid).children(recursive=True)
            vmms = [each.pid for each in family if each.name().startswith(("qemu", "firecr"))]
            # Each env may have a standby too.
            assert 2 <= len(vmms) <= 4
            if manner == "kill":
                trainer.kill()
            else:
                print(file=trainer.stdin, flush=True)
                line_from(trainer, "stopped")
            assert eventually(lambda: not any(map(is_running, vmms)))
            if manner != "kill":
                trainer.communicate("\n")
        finally:
            trainer.kill()
            # A Ray that the user started leaves its agents behind for a minute.
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
