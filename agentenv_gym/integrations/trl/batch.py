"""Finding out whether the other rollouts of a batch have ended.

TRL does not tell an environment. `GRPOTrainer` asks for rewards when a whole batch has ended, and
the asynchronous trainer asks for each while others still play. Guessing would grade unfinished
work, so we look for `GRPOTrainer` among our callers. Without it, each rollout stands alone.
"""

import inspect
import traceback
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Batch:
    """Rollouts that have all ended.

    Attributes:
        environments: Those of this process.
        group: Those that the asking one is compared with. It is empty if another process has some.
    """

    environments: list[object]
    group: list[object]

    @classmethod
    def being_scored(cls, environment: object) -> Self | None:
        """Return the environment's batch, if `GRPOTrainer` is computing rewards in this thread."""
        trainer = _scoring_trainer()
        environments = list(getattr(trainer, "environments", None) or ())
        if environment not in environments:
            return None
        size = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
        # Groups follow one another through the processes' batches, and may lie across two.
        first = trainer.accelerator.process_index * len(environments)
        number = (first + environments.index(environment)) // size
        group = [x for place, x in enumerate(environments, first) if place // size == number]
        return cls(environments, group if len(group) == size else [])


def _scoring_trainer() -> Any:
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "_calculate_rewards":
            return frame.f_locals.get("self")
    return None
