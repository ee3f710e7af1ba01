"""The LangSmith SDK in its OpenTelemetry mode."""

import re

from runwatch._model.events import Kind
from runwatch._model.messages import first, parsed
from runwatch_processors.ingest.dialects.genai import GENAI, PROVIDER_USAGE, kind_by
from runwatch_processors.ingest.dialects.span import OtelSpan

_KIND = "langsmith.span.kind"
_REPR_AND_TRACEBACK = re.compile(r"""(\w+)\((['"]?)(.*?)\2\)\s*(Traceback .*)?""", re.DOTALL)


def _dig(span: OtelSpan, kind: Kind) -> None:
    if kind == "llm":
        usage = span.found[PROVIDER_USAGE] = parsed(span.attributes.get("langsmith.metadata.usage_metadata"))
        for tier in ("priority", "flex"):  # LangChain shows the tier only as the name of a count
            if first(first(usage, "input_token_details"), tier) is not None:
                span.found["gen_ai.response.service_tier"] = tier
        # The cache counts are also in this attribute, as a Python repr.
        for name, count in re.findall(r"'(cache_\w+)': (\d+)", span.text(["gen_ai.usage.input_token_details"])):
            span.found[f"gen_ai.usage.{name}.input_tokens"] = count
    for event in span.events:
        # LangSmith reports every exception as a plain Exception, whose message is the real one's repr and traceback.
        if found := _REPR_AND_TRACEBACK.fullmatch(str(event.attributes.get("exception.message"))):
            parts = {"type": found[1], "message": found[3], "stacktrace": found[4]}
            event.attributes |= {f"exception.{name}": text for name, text in parts.items() if text is not None}


LANGSMITH = GENAI.also(
    markers=(_KIND,),
    kind=kind_by(_KIND, llm="llm", embedding="llm", tool="tool"),
    dig=_dig,
    exceptions_fail=True,
    session_id=("langsmith.metadata.session_id", "langsmith.metadata.thread_id"),
    user_id=("langsmith.metadata.user_id",),
    input=("gen_ai.prompt",),
    output=("gen_ai.completion",),
    provider=("langsmith.metadata.ls_provider",),
)
