"""Small builders of events. A span is known by its name, and times are seconds after a fixed moment."""

import hashlib
import secrets

import msgspec

from runwatch._model.events import End, Error, Heartbeat, Log, ModelCall, Snapshot, Start, Usage

T0_S = 1_790_000_000  # 2026-09-21 14:13:20 UTC


def span_id(name):
    return hashlib.sha256(name.encode()).hexdigest()[:16]


def us(seconds):
    return round((T0_S + seconds) * 10**6)


def as_lines(events):
    return msgspec.json.Encoder().encode_lines(events)


def fresh_name():
    """For an agent or a session in a deployment that other tests share."""
    return f"a{secrets.token_hex(4)}"


class Trace:
    """The events of one run. The span named "root" has no parent, and is every other span's unless told otherwise.

    What follows a # in a name only tells spans of one name apart.
    """

    def __init__(self, agent="chronos", run_id=None):
        self.agent = agent
        self.id = run_id or secrets.token_hex(16)

    def start(self, name, at=0, **fields):
        return Start(**self._span(name, **fields), time_us=us(at))

    def end(self, name, at=0, to=None, error=None, **fields):
        if isinstance(error, str):
            error = Error(message=error)
        fields.setdefault("status", "failed" if error else "ok")
        return End(
            **self._span(name, **fields), started_us=us(at), time_us=us(at + 1 if to is None else to), error=error
        )

    def call(self, name, tokens=None, model="gpt-4o-mini", provider="", **fields):
        """A model call that has ended. `tokens` is a Usage, or the input and output counts."""
        usage = Usage(input_tokens=tokens[0], output_tokens=tokens[1]) if isinstance(tokens, tuple) else tokens
        return self.end(name, kind="llm", llm=ModelCall(model=model, provider=provider, usage=usage), **fields)

    def heartbeat(self, at=0, **fields):
        return Heartbeat(run_id=self.id, time_us=us(at), **fields)

    def snapshot(self, name, state, at=0):
        return Snapshot(run_id=self.id, time_us=us(at), name=name, state=state)

    def log(self, message, at=0):
        return Log(run_id=self.id, time_us=us(at), message=message)

    def _span(self, key, parent="root", **fields):
        if key == "root":
            return {"run_id": self.id, "span_id": span_id(key), "name": self.agent, "kind": "agent"} | fields
        described = {"span_id": span_id(key), "name": key.partition("#")[0], "parent_id": parent and span_id(parent)}
        return {"run_id": self.id} | described | fields
