"""`agentenv-gym eval`."""

import asyncio
import json
import math
import os
import sys
import time
from contextlib import aclosing
from pathlib import Path
from typing import Annotated, Any

import typer
from gymnasium.vector import AutoresetMode

from agentenv_gym.chat.commands import StyleName, style_named
from agentenv_gym.chat.conversation import Agent
from agentenv_gym.chat.run_folder import RunFolder
from agentenv_gym.cli import eval_report
from agentenv_gym.cli.options import AsJson, Config, Exclude, Include, TaskSources, reserving_stdout
from agentenv_gym.episode.task_set import TaskSet
from agentenv_gym.errors import InvalidArgument
from agentenv_gym.evaluation import runs
from agentenv_gym.evaluation.episodes import Evaluation, Keep, still_to_play
from agentenv_gym.evaluation.scores import scores
from agentenv_gym.settings import Settings
from agentenv_gym.vector.entry_points import make_shell_envs

_DEFAULT_KEY_VARIABLE = "OPENAI_API_KEY"
_MAX_K, _MAX_JOBS = 10_000, 4096
_OWN_FIELDS = {"model", "messages", "tools", "stream", "n"}


def evaluate(
    tasks: TaskSources,
    model: Annotated[str, typer.Option(help="The model's name at the server.")],
    base_url: Annotated[
        str, typer.Option(envvar="OPENAI_BASE_URL", help="Such as http://localhost:8000/v1.")
    ],
    k: Annotated[int, typer.Option("-k", min=1, max=_MAX_K, help="Episodes of each task.")] = 1,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", help="The run's folder, new or to resume. Default: in runs/."),
    ] = None,
    jobs: Annotated[int, typer.Option(min=1, max=_MAX_JOBS, help="Episodes at a time.")] = 8,
    commands: Annotated[StyleName, typer.Option(help="How the model gives commands.")] = "tools",
    system: Annotated[str | None, typer.Option(help="A system prompt in place of ours.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="Default: the server's.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="Tokens in one reply.")] = None,
    extra_body: Annotated[str, typer.Option(help="JSON to add to each request.")] = "{}",
    max_steps: Annotated[int | None, typer.Option(min=1, help="As the setting.")] = None,
    threshold: Annotated[float, typer.Option(help="The least reward that is a pass.")] = 1.0,
    keep: Annotated[Keep, typer.Option(help="The episodes whose VMs are persisted.")] = "none",
    api_key_env: Annotated[
        str, typer.Option(help="The variable that holds the key.")
    ] = _DEFAULT_KEY_VARIABLE,
    timeout: Annotated[float, typer.Option(min=0.1, help="Seconds for one request.")] = 600,
    request_retries: Annotated[int, typer.Option(min=0, help="Repeats of a failed request.")] = 6,
    retries: Annotated[int, typer.Option(min=0, help="Repeats of a lost episode.")] = 3,
    include: Include = None,
    exclude: Exclude = None,
    skip_unsupported: Annotated[bool, typer.Option(help="Leave out refused tasks.")] = False,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Score a model at an OpenAI-compatible endpoint, and keep its transcripts."""
    # Importing the client is slow, and no other command needs it.
    from agentenv_gym.evaluation.endpoint import Endpoint

    started = time.monotonic()
    if not all(map(math.isfinite, (threshold, timeout, temperature or 0))):
        raise InvalidArgument("--threshold, --timeout and --temperature must be finite")
    keywords: dict[str, Any] = {"config": config} | ({"max_steps": max_steps} if max_steps else {})
    settings = Settings.load(**keywords)
    sampling = _sampling(extra_body, temperature=temperature, max_tokens=max_tokens)
    key = _take_key(api_key_env, settings)
    endpoint = Endpoint(base_url, key, model, sampling, timeout=timeout, retries=request_retries)
    task_set = TaskSet(
        tasks, settings, skip_unsupported=skip_unsupported, include=include or None, exclude=exclude
    )
    system = style_named(commands).system if system is None else system
    conditions = {"commands": commands, "system": system, "sampling": sampling}
    run = runs.describe(task_set, model, k, threshold, conditions)

    async def play(task_ids: list[str], slots: int) -> None:
        agent = Agent(envs, endpoint, commands, system)
        with eval_report.showing_progress(len(task_ids), threshold) as report:
            evaluation = Evaluation(agent, folder, run, retries=retries, keep=keep, report=report)
            async with aclosing(endpoint):
                await evaluation.play(task_ids, slots)

    with (RunFolder(out) if out else runs.default_folder(run)).writing(run) as folder:
        task_ids = still_to_play(folder, run)
        total = k * len(run.tasks)
        print(f"{len(task_ids)} of {total} episodes to play, in {folder.path}", file=sys.stderr)
        if slots := min(jobs, len(task_ids)):
            keywords |= {"tasks": task_set.tasks, "autoreset_mode": AutoresetMode.DISABLED}
            with reserving_stdout(as_json), make_shell_envs(slots, **keywords) as envs:
                asyncio.run(play(task_ids, slots))
        figures = scores(run, folder.transcripts())
    figures |= {"folder": str(folder.path), "elapsed_seconds": time.monotonic() - started}
    if as_json:
        print(json.dumps(figures, indent=2))
    else:
        eval_report.print_scores(figures, folder.path)
    raise typer.Exit(bool(figures["overall"]["missing"]))


def _sampling(extra_body: str, **named: float | None) -> dict[str, Any]:
    try:
        extra = json.loads(extra_body)
    except ValueError as error:
        raise InvalidArgument(f"--extra-body is not JSON: {error}") from None
    if not isinstance(extra, dict):
        raise InvalidArgument('--extra-body must be a JSON object, such as {"top_p": 0.9}')
    if taken := extra.keys() & _OWN_FIELDS:
        raise InvalidArgument(f"--extra-body cannot set {min(taken)!r}, which eval sets itself")
    return extra | {name: value for name, value in named.items() if value is not None}


def _take_key(variable: str, settings: Settings) -> str:
    """Take the key out of the environment, so that no process that we start inherits it."""
    if variable != _DEFAULT_KEY_VARIABLE and variable not in os.environ:
        # The user may have given the key itself, so the value is not repeated.
        raise InvalidArgument("--api-key-env must be the name of a variable that is set")
    if variable in settings.host_variables:
        raise InvalidArgument(
            f"host_variables would let a task put {variable}, the model's key, into a VM. Give "
            "graders a variable of their own, or name another with --api-key-env."
        )
    return os.environ.pop(variable, "").strip()
