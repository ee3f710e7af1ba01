"""Whether a listed price is the one that a call's host bills.

A closed model has one seller, so whoever else answers for it is a proxy. A model with open weights has a different
price on every host, so its listed price holds only if we know that the call went to the provider that lists it.
"""

import re

from genai_prices.data_snapshot import find_provider_by_id
from genai_prices.types import ModelInfo, ModelPrice, Provider

# Instrumentations give these provider names to any host that has a compatible API.
_APIS = frozenset({"openai", "anthropic"})
# These providers resell other makers' closed models at the maker's price.
_PASS_THROUGH = _APIS | {"google", "aws", "azure", "openrouter"}
_CLOSED_MAKERS = _APIS | {"google", "x-ai", "meta", "perplexity", "voyageai", "elevenlabs", "cursor", "typesafe"}
# These hosts have model names that no other host uses, such as "accounts/fireworks/models/…".
_HOSTS_WITH_OWN_NAMES = frozenset({"aws", "fireworks", "cloudflare", "databricks"})
# These are open-weight models that genai-prices finds under their maker, which sells nothing by that name.
_WEIGHTS = re.compile(r"gpt-oss|gemma|deepseek-(r1|v3)")
_MAKERS_OF_WEIGHTS = frozenset({"openai", "google", "deepseek"})
_ALWAYS_SEARCHES = re.compile(r"-search-(preview|api)|(^|/)sonar")
_OPENROUTER_VARIANT = re.compile(r":(online|nitro|floor|exacto|thinking|extended|batch)$")


def is_sellers_price(host_name: str, model_name: str, lister: Provider, providers: list[Provider]) -> bool:
    """Whether the listed price is what the call's host bills.

    `host_name` is the call's provider, and `lister` is the provider under which genai-prices found the model.
    """
    host = find_provider_by_id(providers, host_name) or find_provider_by_id(providers, host_name.partition(".")[0])
    if host is lister and lister.id not in _APIS:
        return True
    if host is not None and host.id not in _PASS_THROUGH:
        return False
    if lister.id in _MAKERS_OF_WEIGHTS and _WEIGHTS.search(model_name):
        return False
    if lister.id in _CLOSED_MAKERS or lister.id in _HOSTS_WITH_OWN_NAMES:
        return True
    # If the host is unknown, the price holds when the model's name has no prefix or has the lister's, as in "groq/…".
    prefix, slash, _ = model_name.partition("/")
    return host_name in ("", "litellm") and (not slash or find_provider_by_id(providers, prefix) is lister)


def has_unlisted_fee(model_name: str, lister: Provider, model: ModelInfo, price: ModelPrice) -> bool:
    if lister.id == "perplexity":  # Its fee for a request varies, and the library lists the highest.
        return price.requests_kcount is not None
    variant = _OPENROUTER_VARIANT.search(model_name)
    return bool(_ALWAYS_SEARCHES.search(model_name) or (variant and not model.id.endswith(variant[0])))
