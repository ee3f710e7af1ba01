"""Reads the counts in a provider's usage object, keyed by genai-prices' unit names.

The provider is recognized by the object's shape, because behind a proxy the provider's name may only say whose API was
used. The path to each count comes from genai-prices' extractors. We follow those paths ourselves, because the library
is slow at this and rejects an object that lacks a count, as one from a broken stream does. A test checks that the two
agree.
"""

import math
import re
from collections.abc import Sequence
from functools import cache

from genai_prices import data_snapshot
from genai_prices.types import ArrayMatch
from msgspec import Struct

from runwatch._model.events import MAX_TOKENS, Usage
from runwatch._model.messages import Json, first
from runwatch._model.usage import tokens

Counts = dict[str, int]

_EMBEDS = re.compile(r"embed|voyage|rerank", re.IGNORECASE)
# For these models, an unexplained excess in the total is cached tokens, and never reasoning.
_COUNTS_CACHE_APART = re.compile(r"claude|nova", re.IGNORECASE)
_GEMINI_KEYS = frozenset({"promptTokenCount", "candidatesTokenCount", "totalTokenCount"})
# These units can be derived from others. Text is what remains after the other modalities, and five-minute cache writes
# are what remains after the one-hour writes.
_IMPLIED = re.compile(r"_(text|tool|5m)_(\w+_)?tokens")
# Fallback paths that the chosen extractor does not know. Each is used only if the unit has no count yet.
_ELSEWHERE = {
    "input_tokens": "input inputTokenCount inputTextTokenCount prompt_eval_count promptTokens",
    "output_tokens": "output outputTokenCount generation_token_count eval_count completionTokens completion_tokens",
    "cache_read_tokens": "prompt_cache_hit_tokens cached_tokens num_cached_tokens cache_read_input_tokens"
    " input_tokens_details.cached_tokens input_tokens_details.cache_read_input_tokens"
    " input_token_details.cached_tokens input_token_details.cache_read input_token_details.priority_cache_read"
    " input_token_details.flex_cache_read prompt_eval_cached_count cachedInputTokens",
    "cache_write_tokens": "cache_creation_input_tokens input_token_details.cache_creation"
    " input_tokens_details.cache_creation_input_tokens prompt_tokens_details.cache_creation_tokens",
    "cache_write_5m_tokens": "input_token_details.ephemeral_5m_input_tokens",
    "cache_write_1h_tokens": "cache_creation.ephemeral_1h_input_tokens input_token_details.ephemeral_1h_input_tokens"
    " prompt_tokens_details.cache_creation_token_details.ephemeral_1h_input_tokens",
    "output_reasoning_tokens": "reasoning_tokens reasoningTokens output_token_details.reasoning"
    " output_token_details.priority_reasoning output_token_details.flex_reasoning",
    "input_audio_tokens": "input_tokens_details.audio_tokens input_token_details.audio",
    "output_audio_tokens": "output_tokens_details.audio_tokens output_token_details.audio",
    "input_image_tokens": "prompt_tokens_details.image_tokens",
    "output_image_tokens": "completion_tokens_details.image_tokens",
    "web_searches": "server_tool_use.web_search_requests server_side_tool_usage_details.web_search_calls"
    " tool_calls_details.search_web.invocation num_sources_used",
    "social_searches": "server_side_tool_usage_details.x_search_calls",
    "storage_searches": "server_side_tool_usage_details.file_search_calls",
    "code_executions": "server_side_tool_usage_details.code_interpreter_calls server_tool_use.code_execution_requests",
    "rerank_searches": "search_units",
    "input_document_pages": "pages_processed",
}
_BEDROCK_METRICS = {
    "inputTokenCount": "inputTokens",
    "outputTokenCount": "outputTokens",
    "cacheReadInputTokenCount": "cacheReadInputTokens",
    "cacheWriteInputTokenCount": "cacheWriteInputTokens",
}
_INTERACTION_TOTALS = {
    "total_input_tokens": "promptTokenCount",
    "total_output_tokens": "candidatesTokenCount",
    "total_cached_tokens": "cachedContentTokenCount",
    "total_thought_tokens": "thoughtsTokenCount",
    "total_tool_use_tokens": "toolUsePromptTokenCount",
}
_INTERACTION_MODALITIES = {
    "input_tokens_by_modality": "promptTokensDetails",
    "output_tokens_by_modality": "candidatesTokensDetails",
    "cached_tokens_by_modality": "cacheTokensDetails",
    "tool_use_tokens_by_modality": "toolUsePromptTokensDetails",
}


class _Place(Struct):
    """A node in the tree of paths to a usage object's counts. With one tree, each object is walked only once."""

    units: list[str] = []  # A count found here is added to these units.
    spare_units: list[str] = []  # It is also the fallback for these units, if they get no other count.
    fields: dict[str, "_Place"] = {}
    items: list[tuple[ArrayMatch, "_Place"]] = []


def read_counts(usage: dict[str, Json], model: str) -> Counts:
    """Return the counts in a usage object, by unit. A unit is left out if the object does not mention it."""
    usage, extractor = _recognized(usage)
    counts: Counts = {}
    spare: Counts = {}
    _gather(_places(*extractor), usage, counts, spare)
    if extractor[0] in ("anthropic", "aws") and tokens(first(usage, "input_tokens", "inputTokens")) is None:
        # Without the uncached count, the sum holds only cached tokens and is not the whole input.
        counts.pop("input_tokens", None)
    for unit, count in spare.items():
        if not counts.get(unit):
            counts[unit] = count
    if written := counts.get("cache_write_5m_tokens", 0):  # LangChain reports cache writes only by their lifetime.
        written += counts.get("cache_write_1h_tokens", 0)
        counts["cache_write_tokens"] = counts.get("cache_write_tokens") or written
    if extractor[0] == "google" and "input_tokens" in counts:
        counts.setdefault("output_tokens", 0)  # Gemini leaves out a count that is zero
        counts.setdefault("output_text_tokens", 0)
    if "cache_text_read_tokens" in counts:  # the cache is itemized, so it holds none of a modality that is not listed
        counts = {"cache_audio_read_tokens": 0, "cache_image_read_tokens": 0} | counts
    if "gpt-image" in model and "output_tokens" in counts and "output_text_tokens" not in counts:
        counts.setdefault("output_image_tokens", counts["output_tokens"])
    if tokens(seconds := first(usage, "seconds", "prompt_audio_seconds")) is not None:
        counts["audio_seconds"] = counts["input_audio_seconds"] = math.ceil(float(seconds))
    if (total := tokens(first(usage, "total_tokens", "totalTokens", "total"))) is not None:
        add_what_the_total_shows(counts, total, model)
    return counts


def add_what_the_total_shows(counts: Counts, total: int, model: str) -> None:
    """Correct `counts` in place from the reported total.

    A total above input plus output shows that the input left out cached tokens, or that the output left out reasoning.
    """
    if "input_tokens" not in counts:
        if "output_tokens" not in counts and _EMBEDS.search(model):
            counts["input_tokens"] = total
        return
    if (excess := total - counts["input_tokens"] - counts.get("output_tokens", 0)) <= 0:
        return
    cached = counts.get("cache_read_tokens", 0) + counts.get("cache_write_tokens", 0)
    reasoning = counts.get("output_reasoning_tokens", 0)
    if excess != reasoning and excess in (cached, cached + reasoning):
        counts["input_tokens"] += cached
        excess -= cached
    if excess and "output_tokens" not in counts:
        counts["output_tokens"] = excess
    elif excess and (excess == reasoning or not _COUNTS_CACHE_APART.search(model)):
        counts["output_tokens"] += excess
        counts["output_reasoning_tokens"] = max(reasoning, excess)


def as_usage(counts: Counts) -> Usage:
    if counts and max(counts.values()) > MAX_TOKENS:
        counts = {unit: min(count, MAX_TOKENS) for unit, count in counts.items()}
    rest = counts.copy()
    return Usage(
        input_tokens=rest.pop("input_tokens", None),
        output_tokens=rest.pop("output_tokens", None),
        cache_read_tokens=rest.pop("cache_read_tokens", 0),
        cache_write_tokens=rest.pop("cache_write_tokens", 0),
        cache_write_1h_tokens=rest.pop("cache_write_1h_tokens", 0),
        reasoning_tokens=rest.pop("output_reasoning_tokens", 0),
        details=rest,
    )


def is_implied(unit: str) -> bool:
    return _IMPLIED.search(unit) is not None


def _recognized(usage: dict[str, Json]) -> tuple[dict[str, Json], tuple[str, ...]]:
    """Return the usage object in a form that an extractor can read, and that extractor's provider and flavours."""
    if "prompt_tokens" in usage:
        is_perplexitys = "citation_tokens" in usage or "num_search_queries" in usage
        return usage, ("perplexity", "default") if is_perplexitys else ("openai", "chat")
    if "cache_read_input_tokens" in usage or "cache_creation_input_tokens" in usage:
        return usage, ("anthropic", "default")
    if isinstance(cohere := first(usage, "billed_units", "tokens"), dict):
        return cohere, ("cohere", "default")
    if "inputTokens" in usage or "inputTokenCount" in usage:
        return {_BEDROCK_METRICS.get(key, key): value for key, value in usage.items()} | usage, ("aws", "default")
    if "total_input_tokens" in usage:
        return _from_interaction(usage), ("google", "default")
    if "generation_token_count" in usage:  # This is Llama on Bedrock.
        return usage | {"prompt_tokens": usage.get("prompt_token_count")}, ("openai", "chat")
    if "prompt_token_count" in usage:  # These are Gemini's fields, as its Python client names them.
        return {_camel(key): _camel_items(value) for key, value in usage.items()}, ("google", "default")
    if not _GEMINI_KEYS.isdisjoint(usage):
        return usage, ("google", "default")
    return usage, ("openai", "responses", "images", "realtime")


def _from_interaction(usage: dict[str, Json]) -> dict[str, Json]:
    """Gemini's Interactions API has the counts of generateContent under other names."""
    renamed = {name: usage.get(key) for key, name in _INTERACTION_TOTALS.items()}
    for key, name in _INTERACTION_MODALITIES.items():
        if isinstance(items := usage.get(key), list):
            renamed[name] = [
                {"modality": first(item, "modality"), "tokenCount": first(item, "tokens")} for item in items
            ]
    return renamed


def _camel(name: str) -> str:
    head, *rest = name.split("_")
    return head + "".join(map(str.capitalize, rest))


def _camel_items(items: Json) -> Json:
    if not isinstance(items, list):
        return items
    return [{_camel(key): value for key, value in item.items()} for item in items if isinstance(item, dict)]


def _gather(place: _Place, fields: dict[str, Json], counts: Counts, spare: Counts) -> None:
    for key, value in fields.items():
        if key not in place.fields:
            continue
        inner = place.fields[key]
        if type(value) is dict:
            _gather(inner, value, counts, spare)
        elif type(value) is list:
            for step, its_place in inner.items:
                _gather(its_place, _matching(step, value), counts, spare)
        elif (count := tokens(value)) is not None:
            for unit in inner.units:
                counts[unit] = counts[unit] + count if unit in counts else count
            for unit in inner.spare_units:
                spare[unit] = spare.get(unit) or count


def _matching(step: ArrayMatch, items: list[Json]) -> dict[str, Json]:
    for item in items:
        if isinstance(item, dict) and isinstance(name := item.get(step.field), str) and step.match.is_match(name):
            return item
    return {}


@cache
def _places(provider_id: str, *flavors: str) -> _Place:
    root = _Place()
    provider = next(provider for provider in data_snapshot.get_snapshot().providers if provider.id == provider_id)
    for extractor in provider.extractors or ():
        for mapping in extractor.mappings if extractor.api_flavor in flavors else ():
            place = _place_at(root, [mapping.path] if isinstance(mapping.path, str) else mapping.path)
            if mapping.dest not in place.units:  # Several flavours may have the same path.
                place.units.append(mapping.dest)
    for unit, paths in _ELSEWHERE.items():
        for path in paths.split():
            if unit not in (place := _place_at(root, path.split("."))).units:
                place.spare_units.append(unit)
    return root


def _place_at(place: _Place, path: Sequence[str | ArrayMatch]) -> _Place:
    for step in path:
        if isinstance(step, str):
            place = place.fields.setdefault(step, _Place())
        else:
            place.items.append((step, _Place()))
            place = place.items[-1][1]
    return place
