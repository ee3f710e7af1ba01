"""Converting a prompt from runwatch's common message form back to each API's request fields."""

from collections.abc import Callable

from runwatch._model.messages import Json, Message, first
from runwatch._model.wire import as_text

Body = dict[str, Json]

KINDS = ("text", "blob", "uri", "tool_call", "tool_call_response")  # the parts that can be sent again


def _parts(message: Message, *kinds: str) -> list[Body]:
    return [part for part in message["parts"] if part.get("type") in kinds]


def words(messages: list[Message]) -> str:
    return "\n".join(as_text(part.get("content")) for message in messages for part in _parts(message, "text"))


def _address(part: Body) -> Json:
    return part.get("uri") or f"data:{part.get('mime_type')};base64,{part.get('content')}"


def _content(message: Message, text: Callable[[Json], Body], picture: Callable[[Json], Body]) -> Json:
    parts = _parts(message, "text", "blob", "uri")
    if all(part["type"] == "text" for part in parts):
        return words([message]) if parts else None
    return [text(part.get("content")) if part["type"] == "text" else picture(_address(part)) for part in parts]


def chat(messages: list[Message]) -> Body:
    turns: list[Body] = []
    for message in messages:
        turns += (
            {"role": "tool", "tool_call_id": part["id"], "content": as_text(part["response"])}
            for part in _parts(message, "tool_call_response")
        )
        content = _content(
            message,
            lambda text: {"type": "text", "text": text},
            lambda url: {"type": "image_url", "image_url": {"url": url}},
        )
        calls = [
            {"id": part["id"], "type": "function", "function": _function(part)} for part in _parts(message, "tool_call")
        ]
        if content is not None or calls:
            turns.append({"role": message["role"], "content": content} | ({"tool_calls": calls} if calls else {}))
    return {"messages": turns}


def _function(call: Body) -> Body:
    return {"name": call["name"], "arguments": as_text(call["arguments"])}


def responses(messages: list[Message]) -> Body:
    items: list[Body] = []
    for message in messages:
        content = _content(
            message,
            lambda text: {"type": "input_text", "text": text},
            lambda url: {"type": "input_image", "image_url": url},
        )
        items += [{"role": message["role"], "content": content}] * (content is not None)
        items += ({"type": "function_call", "call_id": p["id"]} | _function(p) for p in _parts(message, "tool_call"))
        items += (
            {"type": "function_call_output", "call_id": part["id"], "output": as_text(part["response"])}
            for part in _parts(message, "tool_call_response")
        )
    return {"input": items}


def anthropic(messages: list[Message]) -> Body:
    def block(part: Body) -> Body:
        match part["type"]:
            case "tool_call":
                return {"type": "tool_use", "id": part["id"], "name": part["name"], "input": part["arguments"]}
            case "tool_call_response":
                return {"type": "tool_result", "tool_use_id": part["id"], "content": as_text(part["response"])}
            case "blob":
                source = {"type": "base64", "media_type": part.get("mime_type"), "data": part.get("content")}
                return {"type": "image", "source": source}
            case "uri":
                return {"type": "image", "source": {"type": "url", "url": part.get("uri")}}
        return {"type": "text", "text": part.get("content")}

    system, turns = _turns(messages, "assistant", "content", block)
    return ({"system": system} if system else {}) | {"messages": turns}


def gemini(messages: list[Message]) -> Body:
    names: dict[str, Json] = {}

    def piece(part: Body) -> Body:
        match part["type"]:
            case "tool_call":
                names[as_text(part["id"])] = part["name"]
                return {"functionCall": {"name": part["name"], "args": part["arguments"]}}
            case "tool_call_response":
                response = part["response"] if isinstance(part["response"], dict) else {"result": part["response"]}
                return {"functionResponse": {"name": first(names, as_text(part["id"])), "response": response}}
            case "blob":
                return {"inlineData": {"mimeType": part.get("mime_type"), "data": part.get("content")}}
            case "uri":
                return {"fileData": {"fileUri": part.get("uri")}}
        return {"text": part.get("content")}

    system, turns = _turns(messages, "model", "parts", piece)
    return ({"systemInstruction": {"parts": [{"text": system}]}} if system else {}) | {"contents": turns}


def converse(messages: list[Message]) -> Body:
    def block(part: Body) -> Body:
        match part["type"]:
            case "tool_call":
                return {"toolUse": {"toolUseId": part["id"], "name": part["name"], "input": part["arguments"]}}
            case "tool_call_response":
                return {"toolResult": {"toolUseId": part["id"], "content": part["response"]}}
            case "blob":
                image_format = as_text(part.get("mime_type")).removeprefix("image/")
                return {"image": {"format": image_format, "source": {"bytes": part.get("content")}}}
        return {"text": part.get("content")}

    system, turns = _turns(messages, "assistant", "content", block)
    return ({"system": [{"text": system}]} if system else {}) | {"messages": turns}


def interactions(messages: list[Message]) -> Body:
    def content(part: Body) -> Body:
        if part["type"] == "text":
            return {"type": "text", "text": part.get("content")}
        if part["type"] == "uri":
            return {"type": "image", "uri": part.get("uri")}
        medium = as_text(part.get("mime_type")).partition("/")[0]
        kind = medium if medium in ("image", "audio", "video") else "document"
        return {"type": kind, "mime_type": part.get("mime_type"), "data": part.get("content")}

    steps: list[Body] = []
    for message in messages:
        if message["role"] != "system" and (parts := _parts(message, "text", "blob", "uri")):
            kind = "model_output" if message["role"] == "assistant" else "user_input"
            steps.append({"type": kind, "content": list(map(content, parts))})
        steps += (
            {"type": "function_call", "id": part["id"], "name": part["name"], "arguments": part["arguments"]}
            for part in _parts(message, "tool_call")
        )
        steps += (
            {"type": "function_result", "call_id": part["id"], "result": part["response"]}
            for part in _parts(message, "tool_call_response")
        )
    system = words([message for message in messages if message["role"] == "system"])
    return ({"system_instruction": system} if system else {}) | {"input": steps}


def _turns(messages: list[Message], model: str, field: str, convert: Callable[[Body], Body]) -> tuple[str, list[Body]]:
    """Return the system prompt and the other messages, for an API that separates them and has only two roles."""
    return words([message for message in messages if message["role"] == "system"]), [
        {
            "role": model if message["role"] == "assistant" else "user",
            field: list(map(convert, _parts(message, *KINDS))),
        }
        for message in messages
        if message["role"] != "system"
    ]
