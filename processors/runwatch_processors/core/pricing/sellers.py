"""Whether a listed price is the one that a call's host bills.

A closed model has one seller, so whoever else answers for it is a proxy. A model with open weights has a different
price on every host, so its listed price holds only if we know that the call went to the provider that lists it.
"""

import re

from genai_prices.data_snapshot import find_provider_by_id
from genai_prices.types import ModelInfo, ModelPrice, Provider

# Senders give these names to any host that speaks their API.
_APIS = frozenset({"openai", "anthropic"})
# These sell others' closed models at the maker's price.
_PASS_THROUGH = _APIS | {"google", "aws", "azure", "openrouter"}
_CLOSED_MAKERS = _APIS | {"google", "x-ai", "meta", "perplexity", "voyageai", "elevenlabs", "cursor", "typesafe"}
# Their names for models are theirs alone, such as "accounts/fireworks/models/…".
_HOSTS_WITH_OWN_NAMES = frozenset({"aws", "fireworks", "cloudflare", "databricks"})
# Names of open weights, which the library finds under a maker that sells nothing by that name.
_WEIGHTS = re.compile(r"gpt-oss|gemma|deepseek-(r1|v3)")
_MAKERS_OF_WEIGHTS = frozenset({"openai", "google", "deepseek"})
_ALWAYS_SEARCHES = re.compile(r"-search-(preview|api)|(^|/)sonar")
_OPENROUTER_VARIANT = re.compile(r":(online|nitro|floor|exacto|thinking|extended|batch)$")


def is_sellers_price(host_name: str, model_name: str, lister: Provider, providers: list[Provider]) -> bool:
    """`host_name` is the call's provider, and `lister` is the one under which its model was found."""
    host = find_provider_by_id(providers, host_name) or find_provider_by_id(providers, host_name.partition(".")[0])
    if host is lister and lister.id not in _APIS:
        return True
    if host is not None and host.id not in _PASS_THROUGH:
        return False
    if lister.id in _MAKERS_OF_WEIGHTS and _WEIGHTS.search(model_name):
        return False
    if lister.id in _CLOSED_MAKERS or lister.id in _HOSTS_WITH_OWN_NAMES:
        return True
    # With no host, the name decides: it is the maker's own, or it begins with its provider, as in "groq/…".
    prefix, slash, _ = model_name.partition("/")
    return host_name in ("", "litellm") and (not slash or find_provider_by_id(providers, prefix) is lister)


def has_unlisted_fee(model_name: str, lister: Provider, model: ModelInfo, price: ModelPrice) -> bool:
    if lister.id == "perplexity":  # Its fee for a request varies, and the library lists the highest.
        return price.requests_kcount is not None
    variant = _OPENROUTER_VARIANT.search(model_name)
    return bool(_ALWAYS_SEARCHES.search(model_name) or (variant and not model.id.endswith(variant[0])))
