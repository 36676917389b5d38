"""One HTML file that shows one run, or two side by side.

The browser parses only the list of episodes. Their messages lie in compressed blocks, each of which
is opened when it is needed. The script puts all of it into the page as text, never as markup.
"""

import base64
import gzip
import hashlib
import itertools
import json
import shlex
from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import Any

from agentenv_gym.chat.run_folder import Run, RunFolder
from agentenv_gym.chat.transcript import Message, Transcript
from agentenv_gym.evaluation.scores import outline, scores
from agentenv_gym.sandbox.stored_snapshot import SNAPSHOT_ID

MAX_CHARACTERS = 200_000_000
"""How much of the messages' text a page holds. Past that, the longest lose their middles."""

_MIN_MESSAGE_LENGTH = 200
_EPISODES_IN_A_BLOCK = 50
_LISTED = {"id", "task_id", "reward", "ending", "turns", "group", "parent", "forked_at"}


def render(folders: Sequence[RunFolder]) -> Iterator[str]:
    """Yield the page in pieces. A run that is still being written is shown as far as it is."""
    style, script = (
        files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js")
    )
    limit = _longest_text(folders)
    allowed = f"default-src 'none'; style-src {_hashed(style)}; script-src {_hashed(script)}"
    yield (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{allowed}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>agentenv-gym</title>\n<style>{style}</style>\n<body>\n"
        "<noscript>This page needs JavaScript.</noscript>\n"
    )
    runs = []
    for number, folder in enumerate(folders):
        run, transcripts, listed = folder.run(), folder.transcripts(), list[Transcript]()
        while block := list(itertools.islice(transcripts, _EPISODES_IN_A_BLOCK)):
            details = json.dumps([_details(each, run, limit) for each in block]).encode()
            packed = base64.b64encode(gzip.compress(details, 6, mtime=0)).decode()
            name = f"block-{number}-{len(listed) // _EPISODES_IN_A_BLOCK}"
            yield f'<script type="text/plain" id="{name}">{packed}</script>\n'
            listed += map(outline, block)
        episodes = [each.model_dump(include=_LISTED) for each in listed]
        runs.append(scores(run, listed) | {"name": folder.path.resolve().name, "list": episodes})
    index = json.dumps({"runs": runs, "blockSize": _EPISODES_IN_A_BLOCK}).replace("<", "\\u003c")
    yield f'<script type="application/json" id="index">{index}</script>\n'
    yield f"<script>{script}</script>\n</html>\n"


def _details(transcript: Transcript, run: Run, limit: int) -> dict[str, Any]:
    details = transcript.model_dump(exclude={"messages", "tools", "snapshot", *_LISTED})
    messages = [
        {"role": str(each.get("role")), "parts": [[x, _cut(y, limit)] for x, y in _parts(each)]}
        for each in transcript.messages
    ]
    shell = ""
    if SNAPSHOT_ID.fullmatch(transcript.snapshot):
        store = f"AGENTENV_STORE={shlex.quote(run.store)} " if run.store else ""
        shell = f"{store}agentenv-gym shell {transcript.snapshot}"
    grader_output = _cut(transcript.grader_output, limit)
    return details | {"messages": messages, "shell": shell, "grader_output": grader_output}


def _parts(message: Message) -> Iterator[tuple[str, str]]:
    """Yield the kind and the text of each part of a message."""
    for kind, name in ("thought", "reasoning_content"), ("text", "content"):
        if message.get(name):
            yield kind, str(message[name])
    for call in message.get("tool_calls") or ():
        match call:
            case {"function": {"name": "bash", "arguments": {"command": str(command)}}}:
                yield "command", command
            case {"function": function} | function:
                yield "malformed", json.dumps(function, ensure_ascii=False)


def _longest_text(folders: Sequence[RunFolder]) -> int:
    """Return the length to which texts must be cut, so that all of them fit in the page."""
    lengths = []
    for transcript in itertools.chain.from_iterable(each.transcripts() for each in folders):
        lengths += [len(text) for message in transcript.messages for _, text in _parts(message)]
        lengths.append(len(transcript.grader_output))
    room = MAX_CHARACTERS
    for place, length in enumerate(sorted(lengths)):
        if length > (share := room // (len(lengths) - place)):
            return max(share, _MIN_MESSAGE_LENGTH)
        room -= length
    return MAX_CHARACTERS


def _cut(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    marker = f"[... {len(text) - limit} characters are only in transcripts.jsonl ...]"
    return f"{text[: limit // 2]}\n{marker}\n{text[limit // 2 - limit :]}"


def _hashed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
