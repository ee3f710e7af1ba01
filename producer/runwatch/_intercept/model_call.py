"""A model call as it is recorded, from what its request and its reply say."""

from runwatch._events import End, ModelCall
from runwatch._intercept.endpoints import ModelRequest
from runwatch._intercept.model_apis import ModelReply
from runwatch._messages import Json
from runwatch._values import capture_name


class Call:
    def __init__(self, request: ModelRequest, provider: str, params: Json) -> None:
        """`provider` is the one that the address shows, if any. `params` have been captured."""
        self._request = request
        self._provider = provider
        self._params = params
        self.first_token_ms: float | None = None

    def describe(self, reply: ModelReply | None = None) -> ModelCall:
        request = self._request
        call = ModelCall(
            model=request.model,
            provider=self._provider or (reply and reply.provider) or request.maker,
            params=self._params,
            first_token_ms=self.first_token_ms,
        )
        if reply is not None:
            served = "" if request.model_is_final else reply.model
            call.model = reply.routed_model or served or request.model
            call.provider_usage, call.service_tier, call.tool_uses = reply.usage, reply.service_tier, reply.tool_uses
        call.model = capture_name(call.model)
        return call

    def complete(self, end: End, reply: ModelReply) -> None:
        """Add to the span's end what the reply says of the call."""
        end.llm, end.call_id = self.describe(reply), reply.response_id
        end.name = capture_name(self._request.model) or end.llm.model or end.name
