"""Tasks whose Compose file starts services beside the policy's container."""

import pytest

from agentenv_gym import InvalidTask
from agentenv_gym.settings import Settings
from agentenv_gym.storage.stores import open_store
from agentenv_gym.tasks.task import spec_of
from tests import oci
from tests.support import command, exhaustive, output, pays_if, play, task_set_of, write_task

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("services")]

COMPOSE = "environment/docker-compose.yaml"
WITH_REDIS = """
services:
  main:
    environment: {DATABASE: cache}
    volumes: ["shared:/shared:ro"]
    depends_on:
      seed: {condition: service_completed_successfully}
  db:
    image: redis
    working_dir: /data
    restart: always
    networks: {default: {aliases: [cache]}, back: {}}
    healthcheck: {test: [CMD, redis-cli, ping], interval: 1s, retries: 100}
  seed:
    image: redis
    command: sh -c 'redis-cli -h db rpush rows $$(cat /seed) && wget -O /shared/page back'
    volumes: ["shared:/shared", "./seed.txt:/seed"]
    networks: [back]
    depends_on:
      db: {condition: service_healthy}
      back: {condition: service_healthy}
  back:
    image: busybox
    command: sh -c 'echo $$(hostname) $$(hostname -i) >/tmp/index.html; exec httpd -f -h /tmp'
    read_only: true
    tmpfs: /tmp
    networks: [back]
    healthcheck: {test: "wget -qO- localhost && ! touch /a", interval: 1s, retries: 100}
networks: {back: {}}
volumes: {shared: {}}
"""
IMAGE = '[environment]\ndocker_image = "redis"\n'
ROWS = "redis-cli -h $DATABASE --raw lrange rows 0 -1"


@pytest.fixture(scope="module")
def images(tmp_path_factory, image_map):
    # Debian's redis-server is a link to the other program.
    redis = oci.programs(**{"redis-server": "redis-check-rdb", "redis-cli": "redis-cli"})
    command = ["redis-server", "--protected-mode", "no"]
    layout = oci.layout(tmp_path_factory.mktemp("redis"), oci.busybox(), redis, Cmd=command)
    return image_map | {"redis": layout}


@pytest.fixture
def with_redis(tmp_path, images, make):
    def start(toml, test):
        files = {COMPOSE: WITH_REDIS, "environment/seed.txt": "seeded"}
        task = write_task(tmp_path / "task", toml + IMAGE, pays_if(test), **files)
        return make(tasks=task, image_map=images)

    return start


@pytest.mark.conformance
def test_forks_and_resets_take_the_database_with_them(with_redis, closing):
    env = with_redis("", f"{ROWS} | grep -x 2")
    env.reset()
    forks = [closing(each) for each in env.unwrapped.fork(4)]
    for number, fork in enumerate(forks):
        fork.step(f"redis-cli -h db rpush rows {number}")
    assert [fork.step(ROWS)[0] for fork in forks] == [f"seeded\n{n}\n" for n in range(4)]
    assert [fork.step("submit")[1] for fork in forks] == [0, 0, 1, 0]
    env.step("redis-cli -h db flushall")
    env.reset()
    assert env.step(ROWS)[0] == "seeded\n"


def test_the_policy_has_only_the_shared_volumes_and_networks(with_redis):
    env = with_redis("", "true")
    env.reset()
    box = env.unwrapped.sandbox
    name, address = output(box, "cat /shared/page").split()
    assert (name, output(box, "redis-cli -h db save")) == ("back", "OK\n")
    assert output(box, "find / -xdev -name dump.rdb -o -name 'seed*'") == ""
    assert "redis-server" not in output(box, "ps")
    assert "Read-only" in box.run("touch /shared/new").output
    assert "bad address" in box.run("wget back").output
    assert "unreachable" in box.run(f"wget {address}").output
    output(box, "redis-cli -h db shutdown; until redis-cli -h db ping; do sleep 0.2; done")


def test_a_separate_grader_gets_a_services_evidence(with_redis):
    toml = """
        artifacts = [{source = "/data/rows", service = "db"}]
        [verifier]
        environment_mode = "separate"
        environment = {docker_image = "busybox"}
        collect = [{service = "db", command = "redis-cli --raw lrange rows 0 -1 >rows"}]
    """
    env = with_redis(toml, "grep -x mine /data/rows")
    assert play(env, "redis-cli -h db rpush rows mine").reward == 1
    assert play(env, "mkdir /data; echo mine >/data/rows").reward == 0


@pytest.mark.parametrize(
    ("service", "message"),
    [
        ("command: sh -c 'echo why; exit 3'", "db exited with 3\nwhy$"),
        exhaustive("command: [absent]", "db cannot start: cannot run 'absent'"),
        exhaustive(
            "command: sleep 999, healthcheck: {test: echo ill; false, interval: 1s, retries: 1}",
            "db is unhealthy: its check said 'ill",
        ),
    ],
)
def test_a_service_that_fails_is_the_tasks_fault(tmp_path, image_map, make, service, message):
    files = {COMPOSE: f"services:\n  db: {{image: busybox, {service}}}"}
    with pytest.raises(InvalidTask, match=message):
        make(tasks=write_task(tmp_path / "task", **files), image_map=image_map).reset()


def test_removing_a_services_image_removes_the_tasks_template(tmp_path, make):
    image = oci.layout(tmp_path / "image", oci.busybox(), Labels={"own": str(tmp_path)})
    files = {COMPOSE: f"services:\n  db: {{image: '{image}', command: sleep 999}}"}
    env = make(tasks=write_task(tmp_path / "task", **files), standby=False)
    env.reset()
    store, task_set = open_store(Settings.load().store), task_set_of(env)
    key = task_set.templates.template(spec_of(*task_set.tasks)).key
    assert store.get(key)
    assert command("images", "rm", image).returncode == 0
    assert store.get(key) is None
