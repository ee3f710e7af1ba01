"""A usage object carries no text past the user's rules, and those rules do not change the cost."""

import json

import httpx
import pytest

import runwatch
from runwatch._capture.privacy import usage_without_text, without_content
from tests.core.test_provider_usage import CHAT, PRICED, event, row
from tests.support.provider_replies import completion, only_call

PRIVATE = "ada@example.org"
TEXT = {"billed_to": PRIVATE, "by_user": {PRIVATE: 1}, "notes": [PRIVATE], "type": PRIVATE, "phone": "4755512345"}


def recorded_usage(captured, usage):
    in_memory = httpx.MockTransport(lambda request: httpx.Response(200, json=completion() | {"usage": usage}))
    with runwatch.run("desk"), httpx.Client(transport=in_memory, trust_env=False) as client:
        client.post("http://127.0.0.1/v1/chat/completions", json={"model": "gpt-4o", "messages": []})
    return only_call(captured)["llm"]["provider_usage"]


@pytest.mark.parametrize("rules", [{"capture_content": False}, {"mask": lambda text: "***"}], ids=["off", "mask"])
def test_only_numbers_and_the_terms_of_the_price_leave(captured, rules):
    runwatch.init(**rules)
    billed = CHAT | {"service_tier": "flex", "cost": 0.25, "is_byok": False}
    usage = recorded_usage(captured, billed | TEXT | {"cached_tokens": "7"})
    assert usage.items() >= (billed | {"cached_tokens": 7}).items()
    assert [text for text in (PRIVATE, TEXT["phone"]) if text in json.dumps(captured.events)] == []


def test_by_default_only_credentials_are_masked(captured):
    assert recorded_usage(captured, CHAT | TEXT | {"api_key": "abc"}) == CHAT | TEXT | {"api_key": "[masked]"}


@pytest.mark.parametrize(("model", "told"), [case[:2] for case in PRICED.values()], ids=PRICED)
def test_usage_without_its_text_costs_the_same(model, told):
    whole, bare = row(model, told), row(model, usage_without_text(told))
    assert (bare.cost_usd, bare.billing) == (whole.cost_usd, whole.billing)


def test_a_tier_that_cannot_leave_is_not_taken_for_the_standard_one():
    assert row("gpt-4o", usage_without_text(CHAT | {"service_tier": "for Ada"})).cost_status == "no_price"


def test_without_content_a_librarys_usage_attribute_loses_its_text():
    attributes = {"langfuse.observation.usage_details": json.dumps({"input": 5, "billed_to": PRIVATE})}
    [kept] = without_content(event("gpt-4o", end={"attributes": attributes})).attributes.values()
    assert json.loads(kept) == {"input": 5, "billed_to": None}
