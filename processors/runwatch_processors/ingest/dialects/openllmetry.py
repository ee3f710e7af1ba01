"""OpenLLMetry, from Traceloop. These are its decorators' spans; its model calls follow the conventions."""

from runwatch_processors.ingest.dialects.genai import GENAI, kind_by

_KIND = "traceloop.span.kind"

OPENLLMETRY = GENAI.also(
    markers=(_KIND,),
    kind=kind_by(_KIND, tool="tool", agent="agent", workflow="agent"),
    quotes_text=True,
    agent=("traceloop.entity.name",),
    tool=("traceloop.entity.name",),
    input=("traceloop.entity.input",),
    output=("traceloop.entity.output",),
)
