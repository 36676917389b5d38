"""A Gymnasium `VectorEnv` whose sub-environments are microVMs owned by Ray actors."""

import numbers
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from agentenv_gym.env.shell_env import chosen_start, runner_of
from agentenv_gym.episode.progress import Progress
from agentenv_gym.episode.task_set import TaskSet
from agentenv_gym.errors import HostError, InvalidArgument, InvalidState
from agentenv_gym.host import metrics
from agentenv_gym.images.system.build import build_guest
from agentenv_gym.sandbox import Snapshot, arguments
from agentenv_gym.sandbox.idling import usage
from agentenv_gym.sandbox.idling.stats import Stats
from agentenv_gym.sandbox.snapshot import source_of
from agentenv_gym.sandbox.stored_snapshot import StoredSnapshot
from agentenv_gym.storage.local.cache import Cache
from agentenv_gym.tasks import Grade
from agentenv_gym.vector import batches
from agentenv_gym.vector.dispatcher import Dispatcher, ResetArguments
from agentenv_gym.vector.slot import RestartState, Slot, Transition, core_of
from agentenv_gym.vector.wrapper_state import AnyEnv
from agentenv_gym.vmm import open_backend


class AgentVectorEnv(VectorEnv[Any, Any, Any]):
    """A `VectorEnv` that runs `num_envs` copies of one of our envs, wrapped or not, on Ray.

    Example:
        >>> envs = AgentVectorEnv(lambda: gym.make("AgentEnv/Shell-v0"), num_envs=2)
        >>> _ = envs.reset(seed=0)
        >>> _ = envs.step(["name=left", "name=right"])
        >>> _ = envs.fork([1, 0])
        >>> list(envs.step(["echo $name"] * 2)[0])
        ['right\\n', 'left\\n']
        >>> envs.close()
    """

    def __init__(
        self,
        env_fn: Callable[[], AnyEnv],
        num_envs: int,
        *,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    ) -> None:
        """Call `env_fn` once here, for its spaces and settings, and once in each slot."""
        self.num_envs = arguments.count(num_envs, "num_envs", least=1)
        self.autoreset_mode = _autoreset_mode(autoreset_mode)
        if not callable(env_fn):
            raise InvalidArgument(f"env_fn must be a function that makes an env, not {env_fn!r}")
        env = env_fn()
        # This env plays no episode. It checks the options of resets before any slot sees them.
        self._reference_env = core_of(env)
        with closing(env):
            self.metadata = {**env.metadata, "autoreset_mode": self.autoreset_mode}
            self.render_mode = env.render_mode
            self.single_observation_space = env.observation_space
            self.single_action_space = env.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        task_set = runner_of(self._reference_env).task_set
        settings = task_set.settings
        if settings.has_shared_store:
            # A slot may draw any task, so the pool places its actors by the tasks' mean size.
            settings = settings.model_copy(update={"memory_mib": task_set.mean_memory_mib()})
        else:
            # Done here, a missing program is one error, and the first build shows its progress.
            open_backend(settings.node)
            build_guest(Cache(settings.cache_dir))

        # Importing Ray is slow, and an env on its own does not need it.
        from agentenv_gym.cluster.pool import Pool

        restart_states = [RestartState() for _ in range(self.num_envs)]
        self._pool = Pool(partial(Slot, env_fn), restart_states, settings)
        self._release = weakref.finalize(self, self._pool.close)
        blank = batches.no_observation(self.single_observation_space)
        self._dispatcher = Dispatcher(self._pool, self.autoreset_mode, blank)

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Reset all slots, or those in `options["reset_mask"]`. Slot i gets `seed + i`.

        The options `task` and `snapshot` take one value, or one per slot. A slot that is busy is
        waited for, and its result dropped.
        """
        self._check_open()
        seeds, each = batches.seeds(seed, self.num_envs), batches.options(options, self.num_envs)
        slots = batches.masked_slots(options, self.num_envs)
        self._reset_now(self._checked({slot: (seeds[slot], each[slot]) for slot in slots}))
        return self._latest(slots)

    def step(self, actions: Any) -> batches.Steps:
        """Step every slot, and wait for all."""
        slots = self._ids(None)
        self._dispatcher.step(self._actions(actions, slots), batched=True)
        return self._steps(self._dispatcher.wait(slots, len(slots)))

    def send(self, actions: Any, env_ids: Iterable[int] | None = None) -> None:
        """Start a step in each of these idle slots. `recv` returns the results."""
        self._dispatcher.step(self._actions(actions, self._ids(env_ids)), batched=False)

    def send_reset(
        self, env_ids: Iterable[int] | None = None, options: dict[str, Any] | None = None
    ) -> None:
        """Start a reset in each of these idle slots. Per-slot options follow `env_ids`."""
        slots = self._ids(env_ids)
        each = batches.options(options, len(slots))
        if "reset_mask" in (options or {}):
            raise InvalidArgument("send_reset takes env_ids in place of a reset_mask")
        resets: dict[int, ResetArguments] = {
            slot: (None, own) for slot, own in zip(slots, each, strict=True)
        }
        self._dispatcher.reset(self._checked(resets), batched=False)

    def recv(self, min_count: int = 1, timeout: float | None = None) -> batches.Steps:
        """Return every result that is ready, once there are `min_count` or `timeout` has passed.

        Rows are sorted by `info["env_id"]`. After a timeout there may be none.
        """
        self._check_open()
        busy = self._dispatcher.busy_slots()
        if not (timeout is None or (isinstance(timeout, numbers.Real) and 0 <= timeout < 1e9)):
            raise InvalidArgument(f"timeout must be None or a number of seconds, not {timeout!r}")
        if arguments.count(min_count, "min_count") > len(busy) and timeout is None:
            raise InvalidState(f"recv would wait for ever: {len(busy)} of {min_count} were sent")
        ready = self._dispatcher.wait(busy, min(min_count, len(busy)), timeout)
        observations, rewards, terminated, truncated, info = self._steps(ready)
        info |= {"env_id": np.array(ready, dtype=int), "_env_id": np.ones(len(ready), dtype=bool)}
        return observations, rewards, terminated, truncated, info

    def fork(self, sources: Sequence[int]) -> tuple[Any, dict[str, Any]]:
        """Make slot i a copy of slot `sources[i]`, all at once, and return what `reset` would.

        An overwritten episode is dropped ungraded. Each slot keeps its own random generator.
        """
        self._check_open()
        named = batches.slot_ids(sources, self.num_envs, "sources", unique=False)
        each = batches.spread(named, self.num_envs, "sources")
        moves = {slot: source for slot, source in enumerate(each) if source != slot}
        self._dispatcher.check(moves)
        cluster, node_of = self._pool.cluster, self._pool.node_of
        with metrics.timing("fork", self._pool.tally), ExitStack() as stack:
            saved = self._save(sorted(set(moves.values())), {})
            travelling = {x for slot, x in moves.items() if node_of(slot) != node_of(x)}
            for source, snapshot in saved.items():
                stored, node = source_of(snapshot).stored, node_of(source)
                stack.callback(cluster.delete, stored, node, was_shared=source in travelling)
            for source in travelling:
                cluster.share(source_of(saved[source]).stored, node_of(source))
            self._reset_now({slot: (None, {"snapshot": saved[x]}) for slot, x in moves.items()})
        return self._latest(range(self.num_envs))

    def snapshot(
        self, env_ids: Iterable[int] | None = None, labels: Mapping[str, str] | None = None
    ) -> list[Snapshot]:
        """Save the running episodes of these idle slots, with the state of their wrappers."""
        saved = self._save(self._ids(env_ids), arguments.labels(labels))
        cluster, node_of = self._pool.cluster, self._pool.node_of
        return [cluster.take_over(snapshot, node_of(slot)) for slot, snapshot in saved.items()]

    def grade(self, env_ids: Iterable[int] | None = None) -> list[Grade]:
        """Grade these idle slots as they stand. Their episodes go on."""
        slots = self._ids(env_ids)
        self._dispatcher.check(slots, begun=True)
        return self._ask(dict.fromkeys(slots, Slot.grade))

    def stats(self) -> Stats:
        """Return what the VMs were allocated, what they and their actors use, and latencies."""
        self._check_open()
        return usage.summary(self._pool.tallies())

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method in every slot, or read the attribute if it is not callable."""
        if name in ("reset", "step", "close"):
            raise InvalidArgument(f"call({name!r}) would bypass the vector env: use its {name}()")
        call = partial(Slot.call, name=name, args=args, kwargs=kwargs)
        return tuple(self._ask(dict.fromkeys(self._ids(None), call)))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute in every slot. A list or a tuple gives one value per slot."""
        slots = self._ids(None)
        is_per_slot = isinstance(values, list | tuple)
        each = batches.spread(
            values if is_per_slot else [values] * len(slots), len(slots), "values"
        )
        self._ask({slot: partial(Slot.set_attr, name=name, value=each[slot]) for slot in slots})
        for slot in slots:
            self._pool.restart_states[slot].attributes[name] = each[slot]

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """Copies of the slots' generators."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    def close_extras(self, **kwargs: Any) -> None:
        # Gymnasium 1.2 closes an env from `__del__`, even one whose constructor raised.
        if hasattr(self, "_release"):
            self._release()

    def __enter__(self) -> "AgentVectorEnv":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _save(self, slots: list[int], labels: dict[str, str]) -> dict[int, Snapshot]:
        """Have the actors snapshot all of these slots, or none."""
        self._dispatcher.check(slots, running=True)
        outcomes = self._pool.call(dict.fromkeys(slots, partial(Slot.snapshot, labels=labels)))
        if any(outcome.error for outcome in outcomes.values()):
            for slot in (slot for slot in slots if not outcomes[slot].error):
                stored, node = source_of(outcomes[slot].value).stored, self._pool.node_of(slot)
                self._pool.cluster.delete(stored, node, was_shared=False)
        return {slot: outcomes[slot].get() for slot in slots}

    def _checked(self, resets: dict[int, ResetArguments]) -> dict[int, ResetArguments]:
        """Refuse an unknown task or snapshot before any slot changes, and let all nodes see one."""
        env, cluster = self._reference_env, self._pool.cluster
        for start in {chosen_start(env, options) for _, options in resets.values()}:
            if isinstance(start, StoredSnapshot):
                runner_of(env).task_set.find(Progress.saved_in(start.attachment).info.task_id)
                cluster.share(start, cluster.drivers_node)
        return resets

    def _reset_now(self, resets: Mapping[int, ResetArguments]) -> None:
        self._dispatcher.drain(resets)
        self._dispatcher.reset(resets, batched=True)
        for slot, outcome in zip(resets, self._dispatcher.drain(resets), strict=True):
            start: Transition = outcome.get()
            if start.is_last:
                raise HostError(f"cannot reset slot {slot}: {start.info['error']}")

    def _latest(self, informed: Iterable[int]) -> tuple[Any, dict[str, Any]]:
        """Return every slot's last observation, and the last infos of the `informed` slots."""
        rows = [self._dispatcher.last(slot) for slot in range(self.num_envs)]
        infos = batches.infos({slot: rows[slot] for slot in informed}, self.num_envs)
        return batches.observations(self.single_observation_space, rows), infos

    def _steps(self, slots: list[int]) -> batches.Steps:
        return batches.steps(self.single_observation_space, self._dispatcher.take(slots))

    def _ask(self, calls: Mapping[int, Callable[[Slot], object]]) -> list[Any]:
        """Make a call in each of these slots, and return the results or raise the first error."""
        outcomes = self._pool.call(calls)
        return [outcomes[slot].get() for slot in calls]

    def _actions(self, actions: Any, slots: list[int]) -> dict[int, Any]:
        return batches.actions(actions, slots, self.single_action_space, self.action_space)

    def _ids(self, env_ids: Iterable[int] | None) -> list[int]:
        self._check_open()
        return batches.slot_ids(env_ids, self.num_envs, "env_ids")

    def _check_open(self) -> None:
        if self.closed:
            raise InvalidState("the vector env is closed")


def dispatcher_of(envs: AgentVectorEnv) -> Dispatcher:
    """Open a vector env to `rollouts`. A method would add to the public API."""
    return envs._dispatcher  # noqa: SLF001


def task_set_of(envs: AgentVectorEnv) -> TaskSet:
    return runner_of(envs._reference_env).task_set  # noqa: SLF001


def check_ready_for_rollouts(envs: object, caller: str) -> None:
    if not isinstance(envs, AgentVectorEnv) or envs.autoreset_mode != AutoresetMode.DISABLED:
        raise InvalidArgument(
            f"{caller} needs an AgentVectorEnv made with autoreset_mode=AutoresetMode.DISABLED"
        )
    if busy := dispatcher_of(envs).busy_slots():
        raise InvalidState(f"slots {busy} are busy: call recv() first")


def _autoreset_mode(mode: AutoresetMode | str) -> AutoresetMode:
    try:
        return AutoresetMode(mode)
    except ValueError:
        choices = [each.value for each in AutoresetMode]
        raise InvalidArgument(f"autoreset_mode must be one of {choices}, not {mode!r}") from None
