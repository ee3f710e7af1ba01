"""Where each provider's reply says what will be billed. The server reads the usage; the SDK only finds it."""

import re
from collections import Counter
from collections.abc import Mapping

import msgspec

from runwatch._intercept.assembly import BEDROCK_METRICS, Object, objects
from runwatch._model.messages import Json, first
from runwatch._model.usage import tokens

_MAX_USAGE_BYTES = 64 * 2**10
_TOKEN_COUNT = re.compile(
    r"(total_)?(prompt|input|completion|output|candidates|total)_?token(s|_?count)|(prompt_)?eval_count", re.IGNORECASE
)
_OLLAMA_COUNT = re.compile(r"(prompt_)?eval_(\w+_)?count")
# The name of each count in Converse's usage, in a stream's metrics, and in a header.
_BEDROCK_COUNTS = (
    ("inputTokens", "inputTokenCount", "x-amzn-bedrock-input-token-count"),
    ("outputTokens", "outputTokenCount", "x-amzn-bedrock-output-token-count"),
    ("cacheReadInputTokens", "cacheReadInputTokenCount", "x-amzn-bedrock-cache-read-input-token-count"),
    ("cacheWriteInputTokens", "cacheWriteInputTokenCount", "x-amzn-bedrock-cache-write-input-token-count"),
)
_BILLED_ITEMS = ("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call")
_TOOL_COUNTS_IN_USAGE = ("server_tool_use", "server_side_tool_usage_details", "grounding_tool_count")


def find_usage(body: Json, headers: Mapping[str, str]) -> Object | None:
    fields, meta = body if isinstance(body, dict) else {}, first(body, "meta")
    candidates = (
        first(body, "usage", "usageMetadata", "usage_info"),
        first(first(body, "result"), "usage"),  # Cloudflare
        meta if first(meta, "billed_units", "tokens") else None,  # Cohere
        {name: count for name, count in fields.items() if _OLLAMA_COUNT.fullmatch(name)},
        _bedrock_usage(first(body, BEDROCK_METRICS), headers),
    )
    usage = next((usage for usage in candidates if usage and isinstance(usage, dict)), None)
    return usage if len(msgspec.json.encode(usage)) <= _MAX_USAGE_BYTES else None


def counts_tokens(usage: Json) -> bool:
    """Whether the usage object counts a model's tokens, rather than something like disk space or a quota."""
    counts = first(usage, "billed_units", "tokens") or usage
    return isinstance(counts, dict) and any(
        _TOKEN_COUNT.fullmatch(name) and tokens(count) is not None for name, count in counts.items()
    )


def _bedrock_usage(metrics: Json, headers: Mapping[str, str]) -> Object:
    counts = {name: tokens(first(metrics or headers, metric, header)) for name, metric, header in _BEDROCK_COUNTS}
    return {name: count for name, count in counts.items() if count is not None}


def find_service_tier(body: Json, headers: Mapping[str, str]) -> Json:
    latency = first(first(body, "performanceConfig"), "latency") or headers.get(
        "x-amzn-bedrock-performanceconfig-latency"
    )
    if latency == "optimized":  # Bedrock bills this at rates of its own.
        return "optimized"
    tier = first(body, "service_tier", "serviceTier")
    return first(tier, "type") or tier or first(headers, "x-amzn-bedrock-service-tier", "x-gemini-service-tier")


def find_tool_uses(body: Json, usage: Json) -> dict[str, int]:
    """Uses of the provider's own billed tools, unless the usage counts them already."""
    if first(usage, *_TOOL_COUNTS_IN_USAGE) or first(body, "object") == "response.compaction":
        return {}
    uses: Counter[str] = Counter()
    for item in objects(first(body, "output", "steps")):
        kind = item.get("type")
        if kind == "google_search_call":
            uses["google_search"] += _count(first(item.get("arguments"), "queries"))
        elif kind == "google_maps_call":
            uses["google_maps"] += 1
        elif kind in _BILLED_ITEMS and first(item.get("action"), "type") in (None, "search"):  # Opening a page is free.
            uses[str(kind)] += 1
    if (searches := tokens(first(first(first(body, "tool_usage"), "web_search"), "num_requests"))) is not None:
        uses["web_search_call"] = searches
    for choice in objects(first(body, "candidates", "choices")):
        grounding = choice.get("groundingMetadata")
        uses["google_search"] += sum(
            _count(first(grounding, name)) for name in ("webSearchQueries", "imageSearchQueries")
        )
        uses["google_maps"] += any("maps" in source for source in objects(first(grounding, "groundingChunks")))
        uses.update(str(tool.get("type"))[:64] for tool in objects(first(choice.get("message"), "executed_tools")))
    return dict(+uses)


def _count(queries: Json) -> int:
    return sum(map(bool, queries)) if isinstance(queries, list) else 0
