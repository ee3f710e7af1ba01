"""Identifying the provider that bills for a model call. Providers are named by their genai-prices id, if any."""

import re
from collections.abc import Mapping
from urllib.parse import SplitResult

from runwatch._model.messages import Json, first

# The most specific domain wins.
_DOMAINS = {
    "anthropic.com": "anthropic",
    "claude.googleapis.com": "anthropic",
    "arcee.ai": "arcee",
    "avian.io": "avian",
    "openai.azure.com": "azure",
    "cognitiveservices.azure.com": "azure",
    "ai.azure.com": "azure",
    "azure-api.net": "azure",
    "inference.baseten.co": "baseten",
    "cerebras.ai": "cerebras",
    "api.cloudflare.com": "cloudflare",
    "cohere.ai": "cohere",
    "cohere.com": "cohere",
    "databricks.com": "databricks",
    "azuredatabricks.net": "databricks",
    "deepinfra.com": "deepinfra",
    "deepseek.com": "deepseek",
    "doubleword.ai": "doubleword",
    "elevenlabs.io": "elevenlabs",
    "fireworks.ai": "fireworks",
    "githubcopilot.com": "github-copilot",
    "googleapis.com": "google",
    "groq.com": "groq",
    "router.huggingface.co": "huggingface",
    "meta.ai": "meta",
    "minimax.io": "minimax",
    "minimaxi.com": "minimax",
    "mistral.ai": "mistral",
    "modal.run": "modal",
    "modal.direct": "modal",
    "moonshot.ai": "moonshotai",
    "moonshot.cn": "moonshotai",
    "nebius.ai": "nebius",
    "nebius.com": "nebius",
    "novita.ai": "novita",
    "api.nvidia.com": "nvidia",
    "ollama.com": "ollama",
    "openai.com": "openai",
    "openrouter.ai": "openrouter",
    "ai.cloud.ovh.net": "ovhcloud",
    "perplexity.ai": "perplexity",
    "quicksilverpro.io": "quicksilverpro",
    "sambanova.ai": "sambanova",
    "together.ai": "together",
    "together.xyz": "together",
    "typesafe.ai": "typesafe",
    "voyageai.com": "voyageai",
    "x.ai": "x-ai",
    "z.ai": "zai",
    "bigmodel.cn": "zhipuai",
}
_BEDROCK_HOST = re.compile(r"(^|\.)bedrock[a-z-]*\.[a-z0-9.-]+\.(amazonaws\.com|api\.aws)$")
_SAGEMAKER_HOST = re.compile(r"(^|\.)sagemaker\.[a-z0-9.-]+\.amazonaws\.com$")
_DEFAULT_PORTS = {"11434": "ollama", "1234": "lmstudio"}


def provider_at(url: SplitResult) -> str:
    """Returns "" for an address that is not known."""
    host = url.hostname or ""
    labels = host.split(".")
    provider = next(filter(None, (_DOMAINS.get(".".join(labels[start:])) for start in range(len(labels)))), "")
    if provider == "huggingface" and (route := url.path.strip("/").partition("/")[0]) not in ("", "v1"):
        return f"huggingface_{route}"
    if _BEDROCK_HOST.search(host):
        return "aws"
    if _SAGEMAKER_HOST.search(host):
        return "local"  # The user's own model, on a machine that is billed by the hour.
    return provider or _DEFAULT_PORTS.get(url.netloc.rpartition(":")[2], "")


def provider_in_reply(body: Json, headers: Mapping[str, str]) -> str:
    """Return the server, such as vLLM, that the reply shows it came from, or "" if it shows none.

    Hosted providers run these servers too, so a provider identified by its URL takes precedence.
    """
    fields = body if isinstance(body, dict) else {}
    fingerprint = str(first(body, "system_fingerprint"))
    choices = first(body, "choices")
    choice = choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}
    if "x-ms-served-model" in headers:
        return "azure"
    if fingerprint == "fp_ollama" or "prompt_eval_count" in fields or "eval_count" in fields:
        return "ollama"
    if headers.get("server") == "llama.cpp" or first(first(body, "timings"), "predicted_n") is not None:
        return "llama.cpp"
    if fingerprint.startswith("vllm") or "kv_transfer_params" in fields or "prompt_token_ids" in fields:
        return "vllm"
    return "sglang" if "matched_stop" in choice else ""
