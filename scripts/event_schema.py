"""Print the JSON Schema of an event."""

import json

import msgspec

from runwatch._model.events import Event

if __name__ == "__main__":
    heading = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "A runwatch event, version 1"}
    print(json.dumps(heading | msgspec.json.schema(Event), indent=2))
