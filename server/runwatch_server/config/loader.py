"""Reading the configuration file. A mistake in it is reported with the file, the key or line, and the remedy."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from runwatch_server.errors import CommandError

_MAX_FILE_BYTES = 2**20
_STRAY_COMMA = (
    "a key has no value. Inside {}, a comma ends a value: write 1000 for 1,000, a list as [a, b], and text in quotes"
)
_Model = TypeVar("_Model", bound=BaseModel)


class ConfigError(ValueError):
    """An error for a Pydantic validator to raise. `key` is the path from the model to the wrong value."""

    def __init__(self, message: str, *key: str | int) -> None:
        super().__init__(message)
        self.key = key


class _Loader(yaml.BaseLoader):
    """Every scalar is text, so `environment: no` and `version: 1.10` mean what they say."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for index, (key, value) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is there twice", problem_mark=key.start_mark)
            if node.flow_style and value.value == "" and not value.style and _around(value.start_mark)[0] != ":":
                raise yaml.MarkedYAMLError(problem=_STRAY_COMMA, problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)

    def construct_scalar(self, node: Any) -> Any:
        def expanded(found: re.Match[str]) -> str:
            if not os.environ.get(found[1]):
                raise yaml.MarkedYAMLError(problem=f"the variable {found[1]} is not set", problem_mark=node.start_mark)
            return os.environ[found[1]].strip()

        text = super().construct_scalar(node)
        return "" if node.style is None and text in ("~", "null") else re.sub(r"\$\{(\w+)\}", expanded, text)


def read_file(path: Path, model: type[_Model], stand_ins: Mapping[str, str]) -> _Model:
    """Read and validate a YAML file, or raise CommandError.

    `stand_ins` maps the name of a section to placeholder YAML. In such a section only the entries' names are read, and
    each entry gets the placeholder as its value.
    """
    try:
        with path.open("rb") as file:
            if len(data := file.read(_MAX_FILE_BYTES + 1)) > _MAX_FILE_BYTES:
                raise CommandError(f"{path} is larger than {_MAX_FILE_BYTES:,} bytes.")
        return model.model_validate(_load(data, stand_ins) or {})
    except OSError as error:
        raise CommandError(f"Cannot read the configuration file {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:  # its own text would quote the line, which may hold a secret
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise CommandError(f"{path}, line {line}: {_explain_syntax(error)}.") from None
    except (yaml.YAMLError, RecursionError):
        raise CommandError(f"{path} is not YAML in UTF-8.") from None
    except ValidationError as error:
        raise CommandError("\n".join(f"{path}: {_explain(fault)}." for fault in error.errors()[:10])) from None


def _load(data: bytes, stand_ins: Mapping[str, str]) -> Any:
    loader = _Loader(data)
    root = loader.get_single_node()
    for key, section in root.value if isinstance(root, yaml.MappingNode) else ():
        if isinstance(section, yaml.MappingNode) and (stand_in := stand_ins.get(str(key.value))):
            section.value = [(name, yaml.compose(stand_in, _Loader)) for name, _ in section.value]
    return root and loader.construct_object(root, deep=True)


def _around(mark: Any) -> str:
    """The character before the mark, and the one at it."""
    return str(mark.buffer[mark.pointer - 1 : mark.pointer + 1])


def _explain_syntax(error: yaml.MarkedYAMLError) -> str:
    if error.problem_mark and _around(error.problem_mark) == "${":
        return 'inside {} or [], a value with a variable needs quotes, as in "${NAME}"'
    if error.context == "while scanning an alias" or str(error.problem).startswith("found undefined alias"):
        return 'a value that begins with * needs quotes, as in "*bot", or YAML takes it for an alias'
    return str(error.problem)


def _explain(fault: Any) -> str:
    cause = fault.get("ctx", {}).get("error")
    parts = [part for part in (*fault["loc"], *getattr(cause, "key", ())) if part != "[key]"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).lstrip(".")
    return f"{key or 'at the top'}: {cause or fault['msg']}"
