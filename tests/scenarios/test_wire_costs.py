"""What real clients send and receive ends as calls with the right tokens and cost."""

from decimal import Decimal

from tests.support import provider_replies as replies
from tests.support.agents import agent, finish
from tests.support.processes import ROOT
from tests.support.provider_replies import CHAT_USAGE, chunk, completion, interaction, response
from tests.support.scripted_server import ScriptedServer, aws_chunks, aws_events, sse, whole

# Each cost is the tokens times the provider's published rates, in dollars for a million.
HAIKU = 5020, 100, Decimal(20 * 1 + 5000 * Decimal("0.1") + 100 * 5) / 10**6, "priced"
MINI = 1000, 50, (1000 * Decimal("0.15") + 50 * Decimal("0.6")) / 10**6, "priced"
FLASH = 1000, 50, (1000 * Decimal("0.3") + 50 * Decimal("2.5")) / 10**6, "priced"
UNKNOWN = None, None, None, "no_usage"
SEARCHED = response(output=[{"type": "web_search_call", "action": {"type": "search"}}], model="gpt-5")

# What the agent runs, the replies that it gets, and the row of its one call.
CASES = [
    ("bedrock.converse(modelId=CLAUDE, messages=[])", [whole(replies.CONVERSE)], HAIKU),
    (
        "list(bedrock.converse_stream(modelId=CLAUDE, messages=[])['stream'])",
        [aws_events(*replies.CONVERSE_EVENTS)],
        HAIKU,
    ),
    ("bedrock.invoke_model(modelId=CLAUDE, body='{}')['body'].read()", [whole(replies.CLAUDE)], HAIKU),
    (
        "list(bedrock.invoke_model_with_response_stream(modelId=CLAUDE, body='{}')['body'])",
        [aws_chunks(*replies.CLAUDE_EVENTS)],
        HAIKU,
    ),
    ("openai.responses.create(prompt={'id': 'pmpt_1'})", [whole(response())], MINI),
    (
        "openai.responses.compact(model='gpt-4o-mini', input='Hi')",
        [whole({"object": "response.compaction", "output": [], "usage": replies.RESPONSES_USAGE})],
        MINI,
    ),
    (
        "openai.responses.create(model='gpt-4o-mini', input='Hi', background=True); runwatch.flush();"
        " [openai.responses.retrieve('resp_1') for _ in range(3)]",
        [whole(response(status)) for status in ("queued", "in_progress", "completed", "completed")],
        MINI,
    ),
    (
        "openai.responses.create(model='gpt-5', input='Hi')",
        [whole(SEARCHED)],
        (1000, 50, (1000 * Decimal("1.25") + 50 * 10) / 10**6 + Decimal("0.01"), "priced"),
    ),
    ("gemini.interactions.create(model='gemini-2.5-flash', input='Hi')", [whole(interaction())], FLASH),
    (
        "list(gemini.interactions.create(model='gemini-2.5-flash', input='Hi', stream=True))",
        [sse(*replies.INTERACTION_EVENTS)],
        FLASH,
    ),
    (
        "openai.chat.completions.create(model='ours', messages=[])",
        [whole(completion("ours"), {"x-ms-served-model": "gpt-4o-mini-2024-07-18"})],
        MINI,
    ),
    (
        "list(openai.chat.completions.create(model='gpt-4o-mini', messages=[], stream=True))",
        [sse(chunk({"content": "Hi"}, "stop", model="gpt-4o-mini", x_groq={"usage": CHAT_USAGE}))],
        MINI,
    ),
    ("httpx.post(URL + '/our-gateway', json={'prompt': 'Hi'})", [whole(completion())], MINI),
    (
        "openai.chat.completions.create(model='deepseek-chat', messages=[])",
        [whole(completion("deepseek-chat", system_fingerprint="vllm-0.23.0"))],
        (1000, 50, None, "no_price"),
    ),
    ("openai.images.generate(model='dall-e-3', prompt='A cat')", [whole({"data": [{"b64_json": "AAAA"}]})], UNKNOWN),
    (
        "openai.responses.create(model='gpt-4o-mini', input='Never fetched', background=True)",
        [whole(response("queued", id="resp_2"))],
        UNKNOWN,
    ),
    (
        "openai.responses.create(model='gpt-4o-mini', input='Fetched after the run', background=True)",
        [whole(response("queued", id="resp_3"))],
        MINI,
    ),
]
SCRIPT = """
    import os, sys, httpx
    sys.path.insert(0, os.environ["ROOT"])
    from tests.support import provider_replies as replies

    URL, CLAUDE = os.environ["FAKE"], replies.CLAUDE_ON_BEDROCK
    bedrock, openai, gemini = replies.bedrock_client(URL), replies.openai_client(URL), replies.gemini_client(URL)
    with runwatch.run("every-api") as run:
        print(run.id)
        for line in os.environ["CALLS"].splitlines():
            exec(line)
    input()
    with runwatch.run("collector") as collector:
        openai.responses.retrieve("resp_3")
        print(collector.id, file=sys.stderr)
"""


def test_every_call_is_priced_or_said_to_be_unpriced(deployment):
    rows = [row for _, _, row in CASES]
    unpriced = sum(cost is None for _, _, cost, _ in rows)
    with ScriptedServer() as server:
        server.will_answer(*(reply for _, answers, _ in CASES for reply in answers), whole(response(id="resp_3")))
        calls = "\n".join(line for line, _, _ in CASES)
        env = {"FAKE": server.url, "CALLS": calls, "ROOT": ROOT, "AWS_EC2_METADATA_DISABLED": "true"}
        with agent(SCRIPT, **env, **deployment.agent_env) as process:
            deployment.run(process.run_id, status="ok", llm_calls=len(rows), unpriced_calls=unpriced + 1)
            collector_id = finish(process).split()[-1]

    total = sum(cost or 0 for _, _, cost, _ in rows)
    deployment.run(process.run_id, status="ok", llm_calls=len(rows), unpriced_calls=unpriced, cost_usd=total)
    deployment.run(collector_id, status="ok", llm_calls=0)
    stored = deployment.rows("llm_calls", process.run_id, order="started_at")
    assert [(c["input_tokens"], c["output_tokens"], c["cost_usd"], c["cost_status"]) for c in stored] == rows
