"""`Transcript`: one episode as chat messages, and its form as a line of JSON."""

import json
import secrets
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from agentenv_gym.host.text import encodable

FORMAT = 1

Message = dict[str, Any]
Ending = Literal[
    "",
    "submitted",
    "step_limit",
    "time_limit",
    "context_full",
    "truncated",
    "crashed",
    "env_error",
    "model_error",
]

_FROM_TEXT = BeforeValidator(lambda value: json.loads(value) if isinstance(value, str) else value)


def new_id() -> str:
    return secrets.token_hex(8)


class Transcript(BaseModel):
    """One episode of a language model, so far or whole. docs/transcripts.md explains each field.

    Attributes:
        messages: The conversation, in the form of OpenAI's chat API.
        tools: The schemas of the tools that the model may call. It is empty with fenced commands.
        reward: What the episode earned. It is None while it runs, and if it was lost.
        ending: Why it ended. After "env_error" or "model_error" it is lost, and has no reward.
    """

    id: str = Field(default_factory=new_id)
    task_id: str
    reward: float | None = Field(default=None, allow_inf_nan=False)
    ending: Ending = ""
    error: str = ""
    turns: int = 0
    commands: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    seconds: float = Field(default=0.0, allow_inf_nan=False)
    model_seconds: float = Field(default=0.0, allow_inf_nan=False)
    group: str = Field(default_factory=new_id)
    parent: str = ""
    forked_at: int = 0
    snapshot: str = ""
    rewards: Annotated[dict[str, float], _FROM_TEXT] = {}
    undone: Annotated[list[str], _FROM_TEXT] = []
    grader_output: str = Field(default="", repr=False)
    messages: list[Message] = Field(default=[], repr=False)
    tools: list[dict[str, Any]] = Field(default=[], repr=False)

    def to_json(self) -> str:
        """Return one line of a file of transcripts, without its line end."""
        fields = dict(self) | {"messages": [_for_a_template(each) for each in self.messages]}
        # `datasets` fixes each column's type from the start of a file, where these may be empty.
        fields |= {name: json.dumps(fields[name]) for name in ("rewards", "undone")}
        if not self.tools:
            del fields["tools"]
        # Some readers also split lines at these, which JSON lets stand.
        line = json.dumps({"format": FORMAT} | fields, ensure_ascii=False)
        return encodable(line).translate({x: f"\\u{x:04x}" for x in (0x85, 0x2028, 0x2029)})


def copy_of(transcript: Transcript, **changes: object) -> Transcript:
    """Return a transcript that can be added to. It shares the earlier messages themselves."""
    return transcript.model_copy(update={"messages": list(transcript.messages), **changes})


def _for_a_template(message: Message) -> Message:
    """Keep what chat templates read. They take a call's arguments as an object, and not as text."""
    kept = {"role": message["role"], "content": message["content"]}
    if message["role"] == "assistant":
        # This is OpenAI's mark for a message to train on. Since only some messages have it,
        # `datasets` expects their keys to vary, and takes those that first come late in a file.
        kept["weight"] = 1
    for name in "reasoning_content", "tool_call_id", "name":
        if isinstance(message.get(name), str):
            kept[name] = message[name]
    if calls := message.get("tool_calls"):
        kept["tool_calls"] = [
            {"id": call["id"], "type": "function", "function": _with_object(call["function"])}
            for call in calls
        ]
    return kept


def _with_object(function: dict[str, Any]) -> dict[str, Any]:
    given = function["arguments"]
    arguments = json.loads(given) if isinstance(given, str) else given
    return {"name": function["name"], "arguments": arguments}
