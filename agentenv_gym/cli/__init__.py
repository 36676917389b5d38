"""The `agentenv-gym` command. It imports only the subcommand that is run, so it starts at once."""

import importlib
import sys

import typer

from agentenv_gym.errors import AgentEnvError
from agentenv_gym.host.text import printable

# Each has a module of its name. That holds a function of the same name, or else an `app`.
_SUMMARIES = {
    "demo": "Play four tasks in four VMs, then fork one episode into four.",
    "setup": "Get the guest, the builder and, with KVM, Firecracker.",
    "doctor": "Check this host.",
    "shell": "Open a terminal in a task, an image or a snapshot.",
    "top": "Watch this node's VMs.",
    "bench": "Measure this host, beside the bare VMM, podman and SWE-ReX.",
    "cost": "Replay a trace, and price it by use and by request.",
    "view": "Write one HTML page with a run's scores, transcripts and forks.",
    "eval": "Score a model at an OpenAI-compatible endpoint.",
    "tasks": "List, write, build, check and import tasks.",
    "images": "Put images in the store, and take them out.",
    "snapshots": "List and remove snapshots, and give their space back.",
}
_FUNCTIONS = {"eval": "evaluate"}


def main() -> None:
    app = typer.Typer(
        help="Gymnasium environments in microVMs. Settings come from AGENTENV_<NAME> or --config.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    chosen = next((word for word in sys.argv[1:] if not word.startswith("-")), None)
    for name, summary in _SUMMARIES.items():
        if name == chosen:
            _add_command(app, name)
        else:
            app.command(name, help=summary)(lambda: None)
    try:
        app()
    except AgentEnvError as error:
        sys.exit(printable(f"error: {error}"))


def _add_command(app: typer.Typer, name: str) -> None:
    module = importlib.import_module(f"{__name__}.{name}")
    if hasattr(module, "app"):
        app.add_typer(module.app, name=name)
    else:
        app.command(name)(getattr(module, _FUNCTIONS.get(name, name)))
