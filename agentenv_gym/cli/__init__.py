"""The `agentenv-gym` command."""

import sys

import typer

from agentenv_gym.cli import images, snapshots, tasks
from agentenv_gym.cli.bench import bench
from agentenv_gym.cli.cost import cost
from agentenv_gym.cli.demo import demo
from agentenv_gym.cli.doctor import doctor
from agentenv_gym.cli.eval import evaluate
from agentenv_gym.cli.setup import setup
from agentenv_gym.cli.shell import shell
from agentenv_gym.cli.top import top
from agentenv_gym.cli.view import view
from agentenv_gym.errors import AgentEnvError
from agentenv_gym.host.text import printable


def main() -> None:
    app = typer.Typer(
        help="Gymnasium environments in microVMs. Settings come from AGENTENV_<NAME> or --config.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for command in demo, setup, doctor, shell, top, bench, cost, view:
        app.command()(command)
    app.command("eval")(evaluate)
    app.add_typer(tasks.app, name="tasks")
    app.add_typer(images.app, name="images")
    app.add_typer(snapshots.app, name="snapshots")
    try:
        app()
    except AgentEnvError as error:
        sys.exit(printable(f"error: {error}"))
