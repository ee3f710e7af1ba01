"""A listed price is a call's cost only if it is the one that the call's host bills."""

from decimal import Decimal

import pytest

from tests.core.test_provider_usage import BEDROCK_HAIKU, CHAT, book, row


@pytest.mark.parametrize(
    ("provider", "model"),
    [
        ("openai", "gpt-oss-120b"),
        ("openai", "deepseek-ai/DeepSeek-R1"),
        ("openai", "moonshotai/kimi-k2.5"),
        ("openai.chat", "mistral-nemo"),
        ("anthropic", "kimi-k2.5"),
        ("deepinfra", "deepseek-ai/DeepSeek-R1"),
        ("sambanova", "DeepSeek-R1"),
        ("nebius", "deepseek-r1"),
        ("nvidia", "openai/gpt-oss-120b"),
        ("", "gpt-oss-120b"),
        ("", "deepseek-ai/deepseek-v4-pro"),
        ("openai", "gpt-4o-search-preview"),
        ("openai", "gpt-4o-mini-search-preview"),
        ("openai", "gpt-5-search-api"),
        ("openrouter", "perplexity/sonar-pro"),
        ("openrouter", "anthropic/claude-sonnet-4-5:online"),
    ],
)
def test_another_sellers_price_or_one_without_its_fee_is_only_an_estimate(provider, model):
    span = row(model, CHAT, provider=provider)
    assert (span.cost_status, span.cost_usd) == ("no_price", None)
    assert span.estimated_usd > 0
    own = book(**{model: {"input": 1, "output": 10}})
    assert row(model, CHAT, provider=provider, book=own).cost_usd == Decimal("0.002")


@pytest.mark.parametrize("model", ["llama-3.3-70b-versatile", "meta-llama/Llama-3.1-8B-Instruct", "google/gemma-3"])
def test_open_weights_on_an_unknown_host_have_no_cost(model):
    assert row(model, CHAT, provider="openai").cost_status == "no_price"


@pytest.mark.parametrize(
    ("provider", "model"),
    [
        *(("openai", model) for model in ("gpt-4o", "claude-haiku-4-5", "gemini-2.5-flash", "grok-3", BEDROCK_HAIKU)),
        ("groq", "openai/gpt-oss-120b"),
        ("groq.chat", "llama-3.3-70b-versatile"),
        ("aws", "openai.gpt-oss-120b-1:0"),
        ("deepseek", "deepseek-chat"),
        ("openrouter", "openai/gpt-4o:batch"),
        ("", "deepseek-chat"),
        ("", "mistral-large-latest"),
        ("", "groq/openai/gpt-oss-120b"),
        ("litellm", "groq/llama-3.3-70b-versatile"),
    ],
)
def test_a_closed_model_or_a_known_seller_is_priced(provider, model):
    span = row(model, CHAT, provider=provider)
    assert (span.cost_status, span.cost_usd > 0) == ("priced", True)


@pytest.mark.parametrize("model", ["deepseek/deepseek-chat-v3.1:free", "someone/unlisted:free"])
def test_a_free_model_on_openrouter_costs_nothing(model):
    known, unknown = row(model, CHAT, provider="openrouter"), row(model, CHAT, provider="openai")
    assert (known.cost_status, known.cost_usd) == ("priced", 0)
    assert (unknown.cost_status, unknown.estimated_usd) == ("no_price", 0)


def test_deepinfra_reports_its_cost():
    span = row("deepseek-ai/DeepSeek-R1", CHAT | {"estimated_cost": 0.285}, provider="deepinfra")
    assert (span.cost_status, span.cost_usd) == ("reported", Decimal("0.285"))
