"""What Dockerfiles gain by a common beginning, and what a database adds to a reset."""

import secrets
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from agentenv_gym import ShellEnv, Task
from agentenv_gym.bench.peers import IMAGE, RUN, PodmanStore
from agentenv_gym.bench.studies.support import timed
from agentenv_gym.host import cpu, progress
from agentenv_gym.host.threads import as_they_finish
from agentenv_gym.images.system import debian
from agentenv_gym.settings import Settings
from agentenv_gym.tasks import building
from agentenv_gym.tasks.task import spec_of

# Many public tasks begin with this, or with a longer list of packages.
_SHARED_WORK = "apt-get update && apt-get install -y --no-install-recommends curl"
_SERVE = (
    "cd /etc/postgresql/*/main; echo host all all all trust >pg_hba.conf; "
    "exec /usr/lib/postgresql/*/bin/postgres -D . -k /tmp -h '*' -c ssl=off"
)
_COMPOSE = f"""
services:
  main:
    depends_on: {{db: {{condition: service_healthy}}}}
  db:
    image: debian
    user: postgres
    command: [sh, -c, "{_SERVE}"]
    healthcheck: {{test: pg_isready -h localhost, interval: 1s, retries: 100}}
"""
_PSQL = "/usr/lib/postgresql/*/bin/psql -U postgres -At"


def prefix(tasks: int = 20, work: str = _SHARED_WORK) -> None:
    """Build tasks whose Dockerfiles begin alike, and as many that do the same work apart."""
    with _debian_with("python3") as (_, settings):

        def build(marks: list[str]) -> float:
            texts = (f"FROM debian\nRUN {work} # {mark}\nCOPY own /" for mark in marks)
            files = ({"environment/Dockerfile": x, "environment/own": _new_word()} for x in texts)
            specs = [spec_of(Task(_new_word(), "Nothing.", files=each)) for each in files]
            started = time.perf_counter()
            building.announce(specs, settings)
            builder = building.Builder(settings)
            for _, error in as_they_finish(builder.build, specs, cpu.count()):
                if error:
                    raise SystemExit(error)
            return time.perf_counter() - started

        print(f"the first task, with the builder and the base: {build([_new_word()]):.0f} s")
        shared = build([_new_word()] * tasks)
        print(f"{tasks} tasks that begin alike: {shared:.0f} s", flush=True)
        apart = build([_new_word() for _ in range(tasks)])
        print(f"{tasks} tasks that share nothing: {apart:.0f} s")
        print(f"ratio of the times: {shared / apart:.2f}")


def services(repeats: int = 20) -> None:
    """Reset a task with PostgreSQL and one without, beside podman starting the same containers."""
    with _debian_with("postgresql") as (podman, settings), ExitStack() as stack:

        def env_with(files: dict[str, str]) -> ShellEnv:
            test = f"{_PSQL} -h db -c 'select count(*) from done' >/logs/verifier/reward.txt"
            config = {"environment": {"docker_image": "debian", "network_mode": "no-network"}}
            task = Task("rows", "Add a row.", config=config, files=files | {"tests/test.sh": test})
            env = ShellEnv(task, standby=False, image_map=settings.image_map, store=settings.store)
            stack.callback(env.close)
            env.reset()
            return env

        plain, with_db = env_with({}), env_with({"environment/docker-compose.yaml": _COMPOSE})
        _play_with_forks(with_db)
        times: dict[str, list[float]] = {}
        for _ in range(repeats):
            for name, env in ("without services", plain), ("with PostgreSQL", with_db):
                reset, first = timed(env.reset)[1], timed(lambda: env.step("ls"))[1]  # noqa: B023
                times.setdefault(f"reset {name}", []).append(reset)
                times.setdefault(f"reset and ls {name}", []).append(reset + first)
            query = timed(lambda: _step(with_db, f"{_PSQL} -h db -c 'select 1'"))[1]
            times.setdefault("reset, ls and a query", []).append(reset + first + query)
            times.setdefault("podman, up to a query", []).append(_start_with_podman(podman))
        medians = {name: statistics.median(each) for name, each in times.items()}
        for name, median in medians.items():
            print(f"{name}: {median:.0f} ms")
        for name in "reset", "reset and ls":
            ratio = medians[f"{name} with PostgreSQL"] / medians[f"{name} without services"]
            print(f"{name}, with ÷ without: {ratio:.2f}")


def _play_with_forks(env: ShellEnv) -> None:
    """Check that each fork has a database of its own, before anything is timed."""
    _step(env, f"{_PSQL} -h db -c 'create table done (fork int)'")
    with ExitStack() as stack:
        forks = [stack.enter_context(closing(each)) for each in env.fork(4)]
        for number, fork in enumerate(forks):
            _step(fork, f"{_PSQL} -h db -c 'insert into done values ({number})'")
        rows = [_step(fork, f"{_PSQL} -h db -c 'select * from done'").split() for fork in forks]
        rewards = [each.step("submit")[1] for each in (*forks, env)]
    print(f"the rows of four forks: {rows}; their rewards, and their parent's: {rewards}")


def _step(env: ShellEnv, script: str) -> str:
    observation, _, _, _, info = env.step(script)
    if info["exit_code"]:
        raise SystemExit(f"{script!r} failed: {observation}")
    return observation


def _start_with_podman(podman: PodmanStore) -> float:
    """Time the start of both containers. They share one loopback, which is podman's best case."""

    def start() -> None:
        podman.call(*RUN, "--detach", "--name=db", "--user=postgres", IMAGE, "sh", "-c", _SERVE)
        beside = [word.replace("=none", "=container:db") for word in RUN]
        podman.call(*beside, "--detach", "--name=main", IMAGE, "sleep", "infinity")
        query = f"until {_PSQL} -h localhost -c 'select 1'; do sleep 0.02; done"
        podman.call("exec", "main", "timeout", "60", "sh", "-c", query)

    milliseconds = timed(start)[1]
    for name in "main", "db":
        podman.call("rm", "--force", "--time=0", name)
    return milliseconds


@contextmanager
def _debian_with(package: str) -> Iterator[tuple[PodmanStore, Settings]]:
    """Yield a podman with such an image, and settings with a new store in which it is `debian`."""
    with tempfile.TemporaryDirectory() as scratch:
        files, saved = Path(scratch, "files.tar"), f"docker-archive:{scratch}/saved.tar"
        with progress.working(f"Installing Debian with {package}") as show:
            debian.install([package], files, show)
        with PodmanStore.holding(files) as podman:
            podman.call("push", "--quiet", IMAGE, saved)
            yield podman, Settings.load(image_map={"debian": saved}, store=f"{scratch}/store")


def _new_word() -> str:
    return secrets.token_hex(4)
