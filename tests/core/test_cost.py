import random
from datetime import UTC, datetime
from decimal import Decimal

import genai_prices
import pytest
from genai_prices import data_snapshot

from runwatch._model.events import Error, Usage
from runwatch_processors.core.pricing.rates import built_in_rates
from tests.support.builders import T0_S, Trace, us
from tests.support.stream import Stream, assemble, prices


def test_every_listed_model_costs_what_genai_prices_says():
    rng, when, compared = random.Random(1), datetime.fromtimestamp(T0_S, UTC), 0
    for provider in data_snapshot.get_snapshot().providers:
        for model in provider.models:
            price = model.get_prices(when)
            if (rates := built_in_rates(model.id, price, pytest.fail, is_exact=True)).measures:
                continue
            scale = rng.choice([1000, 300_000])  # the larger reaches the dearer tiers
            plain, read, written, hour, reply, thought = (rng.randrange(scale) for _ in range(6))
            counts = {
                "input_tokens": plain + read + written + hour,
                "cache_read_tokens": read,
                "cache_write_tokens": written + hour,
                "cache_write_1h_tokens": hour,
                "output_tokens": reply + thought,
            }
            theirs = price.calc_price(genai_prices.Usage(**counts, output_reasoning_tokens=thought))["total_price"]
            assert round(rates.cost(Usage(**counts, reasoning_tokens=thought)).usd, 12) == round(theirs, 12), model.id
            compared += 1
    assert compared > 1000


def test_cached_tokens_are_part_of_the_input_and_have_their_own_rates():
    usage = Usage(input_tokens=10_000, output_tokens=0, cache_read_tokens=9000, cache_write_tokens=500)
    run = assemble(Trace().call("chat", usage, model="claude-sonnet-4-5"))
    assert run.input_tokens == 10_000
    assert run.cost_usd == (500 * 3 + 9000 * Decimal("0.30") + 500 * Decimal("3.75")) / 10**6


def test_an_input_that_is_smaller_than_the_cache_left_the_cache_out():
    run = assemble(Trace().call("chat", Usage(input_tokens=400, output_tokens=60, cache_read_tokens=3000)))
    assert (run.input_tokens, run.output_tokens) == (3400, 60)
    assert run.cost_usd == (400 * Decimal("0.15") + 3000 * Decimal("0.075") + 60 * Decimal("0.6")) / 10**6


def test_a_call_with_no_price_has_tokens_and_no_cost_and_marks_the_run():
    stream, trace = Stream(), Trace()
    run = stream.receive(trace.call("mine", (100, 10), model="my-finetune"))
    assert (run.input_tokens, run.cost_usd, run.unpriced_calls) == (100, None, 1)
    run = stream.receive(trace.call("theirs", (1000, 0)))
    assert (run.input_tokens, run.cost_usd, run.unpriced_calls) == (1100, Decimal("0.00015"), 1)


@pytest.mark.parametrize(
    ("usage", "error", "cost", "status"),
    [
        (None, None, None, "no_usage"),
        (Usage(input_tokens=100), None, None, "no_usage"),
        (None, Error(type="ReadTimeout"), None, "no_usage"),
        (None, Error(http_status=429), 0, "priced"),
    ],
)
def test_unknown_usage_is_not_free_but_a_refused_call_is(usage, error, cost, status):
    stream = Stream()
    stream.receive(Trace().call("chat", usage, error=error))
    [span] = stream.changes[-1].spans
    assert (span.cost_usd, span.cost_status, span.output_tokens) == (cost, status, None)


def test_an_embedding_needs_no_output_count():
    assert assemble(
        Trace().call("embed", Usage(input_tokens=10**6), model="text-embedding-3-small")
    ).cost_usd == Decimal("0.02")


@pytest.mark.parametrize(
    ("provider", "model", "same_as"),
    [
        ("", "openai/gpt-4o", ("openai", "gpt-4o")),
        ("", "anthropic:claude-sonnet-4-5", ("anthropic", "claude-sonnet-4-5")),
        ("", "GPT-4o", ("openai", "gpt-4o")),
        ("openai.responses", "gpt-4o-2024-08-06", ("openai", "gpt-4o")),
        ("strands-agents", "claude-sonnet-4-5", ("anthropic", "claude-sonnet-4-5")),
        ("gcp.gemini", "models/gemini-2.5-flash", ("google", "gemini-2.5-flash")),
        ("", "us.anthropic.claude-sonnet-4-5-20250929-v1:0", ("aws", "us.anthropic.claude-sonnet-4-5-20250929-v1:0")),
    ],
)
def test_models_are_found_under_the_names_that_libraries_give_them(provider, model, same_as):
    usage = Usage(input_tokens=1000, output_tokens=100, cache_read_tokens=10)
    expected = prices().rates(*same_as, "", us(0)).cost(usage)
    assert expected.is_exact
    assert prices().rates(provider, model, "", us(0)).cost(usage) == expected


def test_a_self_hosted_model_does_not_get_a_hosted_ones_price():
    assert prices().rates("", "deepseek-chat", "", us(0)) is not None
    assert prices().rates("ollama", "deepseek-chat", "", us(0)) is None


def test_the_price_is_that_of_the_calls_date_and_service_tier():
    def input_rate(model, tier, day):
        return (
            prices()
            .rates("openai", model, tier, int(datetime.fromisoformat(f"{day}T00:00Z").timestamp()) * 10**6)
            .input
        )

    assert (input_rate("o3", "", "2025-05-01"), input_rate("o3", "", "2025-07-01")) == (10, 2)
    assert input_rate("gpt-5", "flex", "2026-12-01") == input_rate("gpt-5", "default", "2026-12-01") / 2
