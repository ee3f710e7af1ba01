"""Counts of tokens: as others write them, and estimated from a call's text."""

import re

from runwatch._events import MAX_TOKENS, Usage
from runwatch._messages import Json, first, parsed

_BYTES_PER_TOKEN = 4
# Fields of a message that hold none of its text.
_ENVELOPE = frozenset({"role", "type", "id", "finish_reason", "signature", "thoughtSignature", "encrypted_content"})
_MESSAGE_KEYS = frozenset({"parts", "content"})
_MEDIA_KEYS = frozenset({"data", "bytes", "b64_json", "images"})
_ENCODED = re.compile(r"(;base64,)[\w+/=-]+|[A-Za-z0-9+/=]{256,}", re.ASCII)


def tokens(value: Json) -> int | None:
    """A count, however it was written. What is not a count is unknown."""
    if value is None or (type(value) is int and 0 <= value <= MAX_TOKENS):
        return value
    if isinstance(value, str) and value.isdecimal() and len(value) < 16:
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= MAX_TOKENS:
        return None
    return int(value)


def estimate_usage(prompt: Json, params: Json, reply: Json, *, ok: bool) -> Usage | None:
    """A rough count from the prompt, the tools' definitions and the reply. None if the call has no text."""
    tools = first(parsed(params), "tools", "toolConfig")
    reply = parsed(reply)
    if not ok and not (isinstance(reply, list) and reply and first(reply[0], "role")):
        reply = None  # the body of an error is not messages
    prompt_bytes, reply_bytes = _text_bytes([parsed(prompt), tools]), _text_bytes(reply)
    if not (prompt_bytes or reply_bytes):
        return None
    return Usage(input_tokens=-(-prompt_bytes // _BYTES_PER_TOKEN), output_tokens=-(-reply_bytes // _BYTES_PER_TOKEN))


def _text_bytes(value: Json) -> int:
    size, pending = 0, [value]
    while pending:
        if isinstance(value := pending.pop(), str):
            size += len(_ENCODED.sub(_unless_media, value).encode(errors="replace"))
        elif isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            if value.get("type") in ("blob", "uri"):
                continue
            for key, item in value.items():
                if key not in _ENVELOPE and not (key in _MEDIA_KEYS and _is_one_word(item)):
                    size += 0 if key in _MESSAGE_KEYS else len(key)
                    pending.append(item)
        elif value is not None:
            size += len(str(value))
    return size


def _is_one_word(value: Json) -> bool:
    return all(isinstance(item, str) and " " not in item for item in (value if isinstance(value, list) else [value]))


def _unless_media(found: re.Match[str]) -> str:
    """Base64 has letters of both cases."""
    text = found[0]
    return "" if found[1] or text not in (text.lower(), text.upper()) else text


def read_usage(usage: Json) -> Usage | None:
    def count(fields: Json, *names: str) -> int:
        return tokens(first(fields, *names)) or 0

    if (prompt := tokens(first(usage, "promptTokenCount", "prompt_token_count"))) is not None:
        # Gemini counts thoughts, and what its own tools add to the prompt, apart.
        thoughts = count(usage, "thoughtsTokenCount", "thoughts_token_count")
        return Usage(
            input_tokens=prompt + count(usage, "toolUsePromptTokenCount", "tool_use_prompt_token_count"),
            output_tokens=count(usage, "candidatesTokenCount", "candidates_token_count") + thoughts,
            cache_read_tokens=count(usage, "cachedContentTokenCount", "cached_content_token_count"),
            reasoning_tokens=thoughts,
        )
    prompt = tokens(first(usage, "prompt_tokens", "input_tokens"))
    reply = tokens(first(usage, "completion_tokens", "output_tokens"))
    if prompt is None and reply is None:
        return None
    prompt_parts = first(usage, "prompt_tokens_details", "input_tokens_details", "input_token_details")
    reply_parts = first(usage, "completion_tokens_details", "output_tokens_details", "output_token_details")
    read, written = count(usage, "cache_read_input_tokens"), count(usage, "cache_creation_input_tokens")
    if prompt is not None and "prompt_tokens" not in usage:
        prompt += read + written  # Anthropic's input leaves the cache out
    return Usage(
        input_tokens=prompt,
        output_tokens=reply,
        cache_read_tokens=read
        or count(prompt_parts, "cached_tokens", "cache_read")
        or count(usage, "prompt_cache_hit_tokens"),
        cache_write_tokens=written or count(prompt_parts, "cache_write_tokens", "cache_creation"),
        cache_write_1h_tokens=count(first(usage, "cache_creation"), "ephemeral_1h_input_tokens"),
        reasoning_tokens=count(reply_parts, "reasoning_tokens", "reasoning", "thinking_tokens"),
    )
