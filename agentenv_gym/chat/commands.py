"""The two ways in which a model gives commands: tool calls, and fenced blocks in its text."""

import json
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from markdown_it import MarkdownIt

from agentenv_gym.chat.transcript import Message
from agentenv_gym.errors import InvalidArgument
from agentenv_gym.host.text import encodable

StyleName = Literal["fenced", "tools"]

_SETTING = "You work on a Linux machine, in one bash shell that keeps its state between commands."
_CUT_OFF = "Nothing was run, because your reply was cut off at its token limit. Be briefer."
_NO_OUTPUT = "(no output)"
_SHELLS = {"bash", "sh", "shell"}
# What is left in the text when a server has not recognised a model's call.
_STRAY_CALL = re.compile(r'<tool_call>|<function[= ]|\[TOOL_CALLS]|\{\s*"name"\s*:\s*"bash"')
_MARKDOWN = MarkdownIt("zero").enable(["fence", "list"])


@dataclass(frozen=True)
class Reading:
    """What a reply asks for. With neither a command nor a problem, the model has finished.

    Attributes:
        message: The reply, in a form that a server takes back as a part of the conversation.
        commands: What to run, in order.
        problem: What to tell the model in place of running anything.
    """

    message: Message
    commands: list[str] = field(default_factory=list)
    problem: str = ""


class Style(Protocol):
    """How a model is asked for commands, how they are found, and how it gets their output."""

    system: str
    tools: list[dict[str, Any]]

    def read(self, message: Message, *, is_cut_off: bool) -> Reading: ...

    def answer(self, reading: Reading, outputs: list[str]) -> list[Message]:
        """Return the messages that hold one output for each command, or else the problem."""


def style_named(name: object) -> Style:
    if name not in ("fenced", "tools"):
        raise InvalidArgument(f"commands must be 'fenced' or 'tools', not {name!r}")
    return Fenced() if name == "fenced" else ToolCalls()


class Fenced:
    """Commands are Markdown's fenced blocks, and outputs are the user's messages."""

    def __init__(self) -> None:
        self.tools: list[dict[str, Any]] = []
        self.system = (
            f"{_SETTING} To run a command, end your reply with a block like this:\n\n"
            "```bash\nls -la\n```\n\n"
            "You will then be shown its output. When the task is done, reply without any block."
        )

    def read(self, message: Message, *, is_cut_off: bool) -> Reading:
        if message.get("tool_calls"):
            raise InvalidArgument('the policy replied with a tool call: pass commands="tools"')
        text = _without_thoughts(message["content"])
        blocks = [token for token in _MARKDOWN.parse(text) if token.type == "fence"]
        # A closed block spans its lines and two more.
        is_closed = all(
            x.map and x.map[1] - x.map[0] == x.content.count("\n") + 2 and _ends_a_line(x.content)
            for x in blocks
        )
        commands = [x.content for x in blocks if x.info.strip().lower() in _SHELLS]
        if commands and is_closed:
            return Reading(message, [command.removesuffix("\n") for command in commands])
        if is_cut_off:
            return Reading(message, problem=_CUT_OFF)
        if blocks or "```" in text:
            problem = (
                "Nothing was run. Put a command between a line ```bash and a line ```. If it has "
                "such lines itself, use four backticks. If you have finished, use no block."
            )
            return Reading(message, problem=problem)
        return Reading(message)

    def answer(self, reading: Reading, outputs: list[str]) -> list[Message]:
        text = "\n".join(output or _NO_OUTPUT for output in outputs)
        return [{"role": "user", "content": reading.problem or text}]


class ToolCalls:
    """Commands are calls of the tool `bash`. A block in the text is only text."""

    def __init__(self) -> None:
        command = {"type": "string", "description": "The command, or a script of several lines."}
        function = {
            "name": "bash",
            "description": "Run a command in a persistent bash shell, and return its output.",
            "parameters": {
                "type": "object",
                "properties": {"command": command},
                "required": ["command"],
            },
        }
        self.tools: list[dict[str, Any]] = [{"type": "function", "function": function}]
        self.system = (
            f"{_SETTING} Run commands with the tool `bash`. When the task is done, reply without "
            "calling it."
        )

    def read(self, message: Message, *, is_cut_off: bool) -> Reading:
        read = [_read_call(call) for call in message.get("tool_calls") or ()]
        commands = [command for _, command in read if command is not None]
        message = {name: value for name, value in message.items() if name != "tool_calls"}
        if read:
            message["tool_calls"] = [call for call, _ in read]
        # A server may mend the JSON of a call that was cut off, and half a command must not run.
        if is_cut_off:
            return Reading(message, problem=_CUT_OFF)
        is_stray = not read and _STRAY_CALL.search(_without_thoughts(message["content"]))
        if is_stray or len(commands) < len(read):
            problem = (
                "Nothing was run, because a tool call was malformed. The only tool is `bash`, and "
                'its arguments are JSON like {"command": "ls"}.'
            )
            return Reading(message, problem=problem)
        return Reading(message, commands)

    def answer(self, reading: Reading, outputs: list[str]) -> list[Message]:
        if not (calls := reading.message.get("tool_calls")):
            return [{"role": "user", "content": reading.problem}]
        texts = [reading.problem] * len(calls) if reading.problem else outputs
        return [
            {"role": "tool", "tool_call_id": call["id"], "content": text or _NO_OUTPUT}
            for call, text in zip(calls, texts, strict=True)
        ]


def _read_call(call: object) -> tuple[dict[str, Any], str | None]:
    """Return a call in a sound form, and its command if it has one.

    Servers refuse a conversation with broken JSON in it, so that becomes the value of `unparsed`.
    """
    call = call if isinstance(call, Mapping) else {}
    function = call["function"] if isinstance(call.get("function"), Mapping) else {}
    name, given = encodable(function.get("name") or "unnamed"), function.get("arguments")
    try:
        arguments = json.loads(given, strict=False) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        arguments = None
    command = arguments.get("command") if isinstance(arguments, Mapping) else None
    if isinstance(command, str):
        command = encodable(command)
        arguments = {"command": command}
    else:
        command, arguments = None, {"unparsed": encodable(given)}
    # A chat template wants an object, and a server wants text. Each gets back what it gave.
    sound = arguments if isinstance(given, Mapping) else json.dumps(arguments, ensure_ascii=False)
    call_id = encodable(call.get("id") or f"c{secrets.token_hex(4)}")
    own = {"id": call_id, "type": "function", "function": {"name": name, "arguments": sound}}
    return {**call, **own}, command if name == "bash" else None


def _without_thoughts(text: str) -> str:
    """Drop a reasoning model's thoughts, whose opening tag is often a part of the prompt."""
    thoughts, end, rest = text.partition("</think>")
    if text.lstrip().startswith("<think>") or (end and thoughts.count("```") % 2 == 0):
        return rest
    return text


def _ends_a_line(content: str) -> bool:
    return not content or content.endswith("\n")
