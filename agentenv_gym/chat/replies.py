"""Calling a user's policy, and making sense of what it returns."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import BaseModel

from agentenv_gym.chat.transcript import Message, Transcript
from agentenv_gym.errors import InvalidArgument
from agentenv_gym.host.text import encodable
from agentenv_gym.vector.async_slots import off_the_loop

ChatPolicy = Callable[[Transcript], Any]
"""Returns a text, an assistant's message, a chat completion or None. It may be a coroutine."""


@dataclass(frozen=True)
class Reply:
    """The assistant's message, with what the server has said about it."""

    message: Message
    is_cut_off: bool = False
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Asker:
    """Calls a policy. Coroutines overlap, and a plain function gets one call at a time."""

    def __init__(self, policy: ChatPolicy) -> None:
        if not callable(policy):
            raise InvalidArgument(f"policy must be a function, not {policy!r:.100}")
        self._policy, self._turn = policy, asyncio.Lock()

    async def ask(self, transcript: Transcript) -> Reply | None:
        if any(map(inspect.iscoroutinefunction, (self._policy, type(self._policy).__call__))):
            returned = self._policy(transcript)
        else:
            async with self._turn:
                returned = await off_the_loop(partial(self._policy, transcript))
        if inspect.isawaitable(returned):
            returned = await returned
        return None if returned is None else _as_reply(returned)


def _as_reply(returned: object) -> Reply:
    if isinstance(returned, BaseModel):
        returned = returned.model_dump(exclude_none=True, warnings=False)
    match returned:
        case str():
            return Reply(_as_message({"content": returned}))
        case {"choices": [{"message": Mapping() as message} as choice, *_], **rest}:
            usage: Any = rest.get("usage") or {}
            tokens = (int(usage.get(x) or 0) for x in ("prompt_tokens", "completion_tokens"))
            return Reply(_as_message(message), choice.get("finish_reason") == "length", *tokens)
        case Mapping() if returned.keys() & {"content", "tool_calls"}:
            return Reply(_as_message(returned))
    raise InvalidArgument(
        "a policy must return a text, an assistant's message, a chat completion or None, "
        f"not {returned!r:.200}"
    )


def _as_message(given: Mapping[str, Any]) -> Message:
    content = given.get("content") or ""
    if isinstance(content, list):
        content = "".join(part.get("text") or "" for part in content if isinstance(part, Mapping))
    message = {**given, "role": "assistant", "content": encodable(content)}
    # Some servers send an empty list of calls, and others refuse to take one back.
    return {name: value for name, value in message.items() if value or name != "tool_calls"}
