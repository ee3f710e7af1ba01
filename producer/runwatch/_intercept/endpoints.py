"""Deciding which HTTP requests are model calls.

A request to a known endpoint is a model call from its start, whether or not its reply reports usage. Any other request
becomes a model call when its reply reports the usage of work that the request asked for.
"""

import re
from typing import NamedTuple
from urllib.parse import SplitResult, unquote

from runwatch._model.messages import Json, first


class _Endpoint(NamedTuple):
    path: re.Pattern[str]
    maker: str
    needs: tuple[str, ...]  # The body must have one of these fields. If there are none, the path is enough.
    needs_model: bool


def _endpoint(path: str, maker: str = "", needs: str = "", *, needs_model: bool = True) -> _Endpoint:
    return _Endpoint(re.compile(f"(?:{path})/?$"), maker, tuple(needs.split()), needs_model)


_BEDROCK = _endpoint(r"/model/(.+)/(?:converse|converse-stream|invoke|invoke-with-response-stream)", "aws")
_ENDPOINTS = (
    _endpoint("/completions", "openai", "messages prompt"),
    _endpoint("/responses(?:/compact)?", "openai", "input prompt previous_response_id conversation"),
    _endpoint("/api/(?:chat|generate|embed|embeddings)", "", "messages prompt input"),
    _endpoint("/embeddings", "openai", "input"),
    _endpoint("/messages|:(?:streamR|r)awPredict", "anthropic", "max_tokens"),
    _endpoint(":(?:streamG|g)enerateContent", "google", "contents"),
    _endpoint(":embedContent|:batchEmbedContents", "google", "content requests"),
    _endpoint("/interactions", "google", "input previous_interaction_id"),
    _endpoint("/publishers/[^/]+/models/[^/]+:predict|/v1beta/models/[^/]+:predict", "google", "instances"),
    _BEDROCK,
    _endpoint("/v[12]/(?:chat|embed)", "", "messages message texts images inputs"),
    _endpoint("/rerank", "", "documents"),
    _endpoint("/ocr", "", "document"),
    _endpoint("/images/(?:generations|edits|variations)", "openai", "prompt model", needs_model=False),
    _endpoint("/audio/(?:speech|transcriptions|translations)", "openai", needs_model=False),
    _endpoint("/v1/text-to-speech/[^/]+(?:/stream)?(?:/with-timestamps)?", "", "text", needs_model=False),
    # These start work that is billed later, and whose usage no reply gives call by call.
    _endpoint("/v1/videos(?:/generations|/edits|/extensions|/[^/]+/remix)?", "", "prompt", needs_model=False),
    _endpoint("/batches|/batch/jobs", "", "input_file_id input_files", needs_model=False),
    _endpoint("/messages/batches", "anthropic", "requests", needs_model=False),
    _endpoint(":batchGenerateContent|:asyncBatchEmbedContent|:predictLongRunning|/batchPredictionJobs", "google"),
    _endpoint("/model-invocation-job|/async-invoke", "aws", "modelId"),
    _endpoint("/agentAliases/[^/]+/sessions/[^/]+/text|/retrieveAndGenerate(?:Stream)?", "aws", needs_model=False),
)
_MODEL_IN_PATH = re.compile(r"/(?:models|deployments)/([^/:]+)")
# Other ARNs, such as that of an application's inference profile, do not say which model or price they stand for.
_MODEL_IN_ARN = re.compile(r"^arn:[^/]*:(?:foundation-model|inference-profile)/")

_COUNTS_OR_REPORTS = re.compile(
    r"count[-_]?tokens?|tokens?[-_]?count|compute_?tokens|tokeniz|/input_tokens|/(usage|billing|costs?)([/_-]|$)",
    re.IGNORECASE,
)
_PROMPT_FIELDS = ("messages", "contents", "input", "inputs", "prompt", "documents", "texts")
_RESULT_FIELDS = (
    *("choices", "candidates", "output", "outputs", "steps", "content", "text", "answer", "completion", "generation"),
    *("embedding", "embeddings"),
)


class ModelRequest(NamedTuple):
    maker: str = ""  # the company that defined the API, used as the provider when that is not known
    model: str = ""
    name: str = ""  # the span's name, if the request names no model
    model_is_final: bool = False  # The price depends on the id that was asked for, not on the one in the reply.


def recognize(method: str, url: SplitResult, body: Json) -> ModelRequest | None:
    for endpoint in _ENDPOINTS if method == "POST" else ():
        if not (found := endpoint.path.search(url.path)) or (endpoint.needs and first(body, *endpoint.needs) is None):
            continue
        if endpoint is _BEDROCK:
            model = bedrock_model(unquote(found[1]))
            return ModelRequest("aws", model, model_is_final=True) if "." in model or ":" in model else None
        model = model_of(url, body)
        stand_in = first(body, "agent", "agent_id") or first(first(body, "prompt"), "id")
        if model or isinstance(stand_in, str) or not endpoint.needs_model:
            maker = "azure" if "/openai/deployments/" in url.path else endpoint.maker
            return ModelRequest(maker, model, stand_in if isinstance(stand_in, str) else found[0].strip("/:"))
    return None


def model_of(url: SplitResult, body: Json) -> str:
    in_path = _MODEL_IN_PATH.search(url.path)
    model = first(body, "model", "model_id", "modelId") or (in_path[1] if in_path else None)
    return model if isinstance(model, str) else ""


def bedrock_model(identifier: str) -> str:
    return _MODEL_IN_ARN.sub("", identifier)


def asked_for(url: SplitResult, request: Json, reply: Json) -> bool:
    """Whether the usage in the reply to a POST is that of this request, and not a count, a report or a record."""
    if _COUNTS_OR_REPORTS.search(url.path):
        return False
    fields = [request, *request.values()] if isinstance(request, dict) else []
    usage = first(reply, "usage", "usageMetadata")
    if usage is not None and any(first(field, "usage", "usageMetadata") == usage for field in fields):
        return False  # A store echoes what it was given.
    if (reply_id := first(reply, "id", "responseId")) and reply_id in (*url.path.split("/"), *fields):
        return False  # The reply existed before the request.
    return first(request, *_PROMPT_FIELDS) is not None or first(reply, *_RESULT_FIELDS) is not None
