"""A policy that asks an OpenAI-compatible server, and sorts out whose fault each failure is."""

import re
from typing import Any
from urllib.parse import urlsplit

import openai

from agentenv_gym.chat.transcript import Message, Transcript
from agentenv_gym.errors import HostError, InvalidArgument

# The API has no code for these, so each server says it in its own words.
_CONTEXT_IS_FULL = re.compile(
    r"context[ _](length|size|window)|max(imum)?[ _]model[ _]len|(prompt|input) is too long"
    r"|longer than the model|maximum number of tokens allowed|`inputs` tokens|reduce the length",
    re.IGNORECASE,
)
_CALL_IS_MALFORMED = re.compile(r"tool_use_failed|(failed to parse|error parsing) tool call", re.I)
_MAX_ERROR_LENGTH = 500
_SENT_BACK = ("role", "content", "tool_calls", "tool_call_id", "reasoning_content")


class Endpoint:
    """A `ChatPolicy`. It raises `HostError` if one episode is lost, and else what ends the run.

    The client itself repeats a request after a 429, a 5xx, a timeout or a broken connection.
    """

    def __init__(
        self,
        base_url: str,
        key: str,
        model: str,
        sampling: dict[str, Any],
        *,
        timeout: float,
        retries: int,
    ) -> None:
        try:
            parts = urlsplit(base_url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise InvalidArgument("--base-url must be a URL, such as http://localhost:8000/v1")
        if not (key.isascii() and key.isprintable()):
            raise InvalidArgument("the API key has a character that a header cannot carry")
        self._name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._secrets = [secret for secret in (key, parts.password, parts.query) if secret]
        self._model, self._sampling = model, sampling
        self._has_answered = False
        self._client = openai.AsyncOpenAI(
            base_url=base_url, api_key=key or "none", timeout=timeout, max_retries=retries
        )

    async def __call__(self, transcript: Transcript) -> object:
        body = self._sampling | ({"tools": transcript.tools} if transcript.tools else {})
        # Messages go past the client's own conversion, which takes milliseconds for a long chat.
        body["messages"] = [_for_the_server(message) for message in transcript.messages]
        try:
            completion = await self._client.chat.completions.create(
                model=self._model, messages=[], extra_body=body
            )
        except openai.APIStatusError as error:
            return self._after_refusal(error)
        except (openai.APIError, ValueError) as error:
            raise self._failure(f"failed: {error} {error.__cause__ or ''}") from None
        choices = getattr(completion, "choices", None)
        first = choices[0] if choices and isinstance(choices, list) else None
        if not getattr(first, "message", None) or _is_aborted(first):
            raise self._failure(f"sent no whole chat completion: {completion!r}")
        self._has_answered = True
        return completion

    async def aclose(self) -> None:
        await self._client.close()

    def _after_refusal(self, error: openai.APIStatusError) -> object:
        """Return what stands for the reply if the model is to blame, and otherwise raise."""
        status, said = error.status_code, f"answered {error.status_code}: {error.body}"
        # With a 500, llama.cpp means that other requests have filled its cache.
        if status in (400, 413, 422) and _CONTEXT_IS_FULL.search(said):
            return None
        if status in (400, 500) and _CALL_IS_MALFORMED.search(said):
            return {"tool_calls": [{"function": {"name": "bash", "arguments": ""}}]}
        if status in (401, 403) and not (status == 403 and self._has_answered):
            advice = "Check the key, which is read from the variable that --api-key-env names."
        elif status in (404, 405) and not self._has_answered:
            advice = "Check --model, and --base-url, which usually ends in /v1."
        elif status in (400, 422) and not self._has_answered:
            advice = "If the server cannot call tools, pass --commands fenced."
        else:
            raise self._failure(said) from None
        raise InvalidArgument(f"{self._failure(said)}\n{advice}") from None

    def _failure(self, what: str) -> HostError:
        # A server may repeat the key in its answer, and this text goes into a file.
        for secret in self._secrets:
            what = what.replace(secret, "[hidden]")
        return HostError(f"the model's server at {self._name} {what.strip()[:_MAX_ERROR_LENGTH]}")


def _is_aborted(choice: object) -> bool:
    return getattr(choice, "finish_reason", None) in ("abort", "error")


def _for_the_server(message: Message) -> Message:
    return {name: message[name] for name in _SENT_BACK if name in message}
