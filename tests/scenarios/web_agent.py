"""An agent behind FastAPI, for the scenarios. Its arguments are the port, and how its spans reach runwatch."""

import asyncio
import logging
import os
import sys
import time

import uvicorn
from fastapi import BackgroundTasks, Depends, FastAPI
from fastapi.responses import StreamingResponse
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import runwatch
from runwatch.otel import LiveSpanProcessor

port, options = int(sys.argv[1]), sys.argv[2].split("+")
provider, app = TracerProvider(), FastAPI()
if "live" in options:
    provider.add_span_processor(LiveSpanProcessor())
if "exporter" in options:
    exporter = OTLPSpanExporter(os.environ["RUNWATCH_URL"] + "/v1/traces")
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=50))
trace.set_tracer_provider(provider)
if "contrib" in options:
    FastAPIInstrumentor.instrument_app(app)
tracer = trace.get_tracer("library")
DEAR_CALL = {
    "gen_ai.operation.name": "chat",
    "gen_ai.request.model": "gpt-4o",
    "gen_ai.usage.input_tokens": 500_000,
    "gen_ai.usage.output_tokens": 0,
}


@app.get("/health")
def health():
    return "ok"


@app.get("/crash")
def crash(agent: str):
    try:
        with runwatch.run(agent, user_id="u-1", budget_usd=0.001), runwatch.step("plan"):
            with tracer.start_as_current_span("chat", attributes=DEAR_CALL):
                pass
            raise KeyError("route")
    except KeyError:
        logging.info("The agent failed.")
    return "Sorry"


@app.get("/crash-in-otel")
def crash_in_otel(agent: str):
    try:
        attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": agent}
        with tracer.start_as_current_span("invoke_agent", attributes=attributes):
            raise KeyError("route")
    except KeyError:
        logging.info("The agent failed.")
    return "Sorry"


@app.get("/async-stream")
async def async_stream(agent: str):
    async def words():
        with runwatch.run(agent):
            for n in range(1000):
                with runwatch.llm("gpt-4o") as call:
                    call.usage(input_tokens=n, output_tokens=1)
                yield "word\n"
                await asyncio.sleep(0.05)

    return StreamingResponse(words())


@app.get("/sync-stream")
def sync_stream(agent: str):
    def words():
        with runwatch.run(agent):
            for n in range(1000):
                with runwatch.llm("gpt-4o") as call:
                    call.usage(input_tokens=n, output_tokens=1)
                yield "word\n"
                time.sleep(0.05)

    return StreamingResponse(words())


def ask():
    with runwatch.llm("gpt-4o") as call:
        call.usage(input_tokens=1, output_tokens=1)


def in_a_run(agent: str):
    with runwatch.run(agent, user_id="u-1"):
        yield


@app.get("/dependency", dependencies=[Depends(in_a_run)])
def dependency():
    ask()


@app.get("/returned-stream")
def returned_stream(agent: str):
    with runwatch.run(agent, user_id="u-1"):
        return StreamingResponse(f"{ask()}" for _ in range(1))


@app.get("/task")
def task(agent: str, tasks: BackgroundTasks):
    with runwatch.run(agent, user_id="u-1"):
        tasks.add_task(ask)


runwatch.init()
uvicorn.run(app, port=port, log_level="warning")
