"""One sub-environment, wrappers and all, as it lives inside an actor."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from agentenv_gym.env import ShellEnv
from agentenv_gym.errors import HostError, InvalidArgument
from agentenv_gym.host import metrics
from agentenv_gym.sandbox import Snapshot
from agentenv_gym.tasks import Grade
from agentenv_gym.vector import wrapper_state
from agentenv_gym.vector.wrapper_state import AnyEnv

_ATTACHMENT = "wrappers"


@dataclass
class Transition:
    observation: Any
    info: dict[str, Any]
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False

    @property
    def is_last(self) -> bool:
        return self.terminated or self.truncated


@dataclass
class Heritage:
    """What a slot's successor takes over when its actor dies."""

    generator: dict[str, Any] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)


def core_of(env: object) -> ShellEnv:
    core = getattr(env, "unwrapped", env)
    if not isinstance(core, ShellEnv):
        raise InvalidArgument(f"env_fn must return an AgentEnv env, wrapped or not, not {env!r}")
    return core


class Slot:
    def __init__(self, env: AnyEnv, heritage: Heritage) -> None:
        self._env = env
        self._core = core_of(env)
        self._last: tuple[Any, dict[str, Any]] | None = None
        self._core._is_in_slot = True
        vars(self._core).update(heritage.generator)
        self._assigned: dict[str, Any] = {}
        for name, value in heritage.attributes.items():
            self.set_attr(name, value)

    def reset(
        self, seed: int | None, options: dict[str, Any] | None
    ) -> tuple[Transition, dict[str, Any]]:
        """Begin an episode. Return its start, and the state of the generator."""
        self._last = self._resume(seed, options or {}) or self._env.reset(
            seed=seed, options=options
        )
        generator = {name: getattr(self._core, name) for name in ("_np_random", "_np_random_seed")}
        return Transition(*self._last), generator

    def step(self, action: Any) -> Transition:
        self._check_begun()
        observation, reward, terminated, truncated, info = self._env.step(action)
        self._last = observation, info
        if not truncated:
            self._core._checkpoint(self._attachments)
        return Transition(observation, info, float(reward), bool(terminated), bool(truncated))

    def snapshot(self, labels: Mapping[str, str]) -> Snapshot:
        self._check_begun()
        return self._core._snapshot(labels, self._attachments())

    def grade(self) -> Grade:
        self._check_begun()
        return self._core.grade()

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        member = self._env.get_wrapper_attr(name)
        return member(*args, **kwargs) if callable(member) else member

    def set_attr(self, name: str, value: Any) -> None:
        self._env.set_wrapper_attr(name, value)
        self._assigned[name] = value

    def close(self) -> None:
        try:
            self._env.close()
        finally:
            self._core.close()

    def _resume(self, seed: int | None, options: dict[str, Any]) -> Any:
        """Restore a snapshot that wrappers like ours took. No wrapper sees that as a reset."""
        start = self._core._chosen_start(options)
        if not isinstance(start, Snapshot):
            return None
        with start._opened() as bundle:
            saved = bundle.attachment(_ATTACHMENT)
            apply = wrapper_state.prepare(self._env, saved) if saved else None
            if apply is None:
                return None
            with metrics.timing("reset"):
                self._core._resume(bundle)
        super(ShellEnv, self._core).reset(seed=seed)
        observation, info = apply()
        for name, value in self._assigned.items():
            if not self._env.has_wrapper_attr(name):
                self._env.set_wrapper_attr(name, value)
        if "checkpoint" in info:
            # The first release saved no `shell_exited`, and the checkpoint is the source's own.
            info = {"shell_exited": False} | info | {"checkpoint": ""}
        return observation, info

    def _attachments(self) -> dict[str, bytes]:
        return {_ATTACHMENT: wrapper_state.dump(self._env, self._last)}

    def _check_begun(self) -> None:
        # The driver lets no call through before a reset, so this slot has replaced another.
        if self._last is None:
            raise HostError("the episode was lost with its Ray actor")
