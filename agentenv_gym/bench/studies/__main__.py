"""Runs one study, and prints its figures. Settings come from `AGENTENV_<NAME>` variables."""

import typer

from agentenv_gym.bench.studies import (
    builds,
    grading,
    idle,
    images,
    rollouts,
    sandboxes,
    snapshots,
    soak,
)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for study in (
    *(snapshots.size, snapshots.tree, snapshots.depth, snapshots.large),
    *(sandboxes.transfer, sandboxes.overlap, sandboxes.one_loop),
    images.on_demand,
    grading.guarded,
    rollouts.busy,
    *(builds.prefix, builds.services),
    *(idle.reclaim, idle.crowd, idle.crowd_awake, idle.thousand),
):
    app.command()(study)
app.command("soak")(soak.main)

if __name__ == "__main__":
    app()
