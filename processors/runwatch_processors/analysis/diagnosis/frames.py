"""The frames of a traceback that are in the agent's own code."""

import re
import sys
from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct, field

_FRAMES_PER_EXCEPTION = 3
_EXCEPTIONS = 3
_LONGEST_LINE = 1000

_MARGIN = re.compile(r" *(?:[|+] )?")  # an exception group draws a box around each member
_PYTHON_FRAME = re.compile(r' *File "(?P<file>[^"]+)", line (?P<line>\d{1,9})(?:, in (?P<function>.*))?')
_NODE_FRAME = re.compile(r" +at (?:(?P<function>[^()]+) \()?(?P<file>[^()]+):(?P<line>\d{1,9}):\d+\)?(?: \{)?")
_HEADER = "Traceback (most recent call last):"

# These match paths with forward slashes.
_PACKAGE = re.compile(r"(^|/)(site-packages|dist-packages|node_modules|[^/]+\.egg)/|venv/bin/[^/.]+$|\.(pyx|pxi)$")
_RUNWATCH = re.compile(r"(^|/)runwatch/(_\w+(/\w+)?|otel|testing)\.py$")
_RUNTIME = re.compile(r"^<frozen |^node:|(^|/)lib(64)?/(python|pypy)\d[\d.]*t?/|/python\d+\.zip/")
# On Windows the folder has no version in its name: C:\Python312\Lib\json, or C:\miniconda3\envs\app\lib\json.
_WINDOWS_LIBRARY = re.compile(r"/(Lib|lib)/(\w+)")
_WINDOWS_PYTHON = re.compile(r"python|conda|forge|/envs/", re.IGNORECASE)


class Frame(Struct):
    file: str
    line: int
    function: str
    code: str = ""
    raised: Annotated[str, Meta(description="On the last frame of each exception of a chain, that exception")] = ""


class _Stack(Struct):
    """One exception's frames, the outermost first."""

    frames: list[Frame] = field(default_factory=list)
    raised: str = ""


def own_frames(tracebacks: Iterable[str]) -> list[Frame]:
    """Return the last frames of each chained exception, from the first traceback with any in the agent's own code.

    If no traceback has any, as when the agent is itself an installed package, frames from any package are accepted.
    """
    read = [_stacks(traceback) for traceback in tracebacks]
    for packages_count in (False, True):
        for stacks in read:
            if frames := _last_frames(stacks, packages_count=packages_count):
                return frames
    return []


def exceptions_in(traceback: str) -> list[str]:
    """The line that names each exception of a chain, the earliest first."""
    return [stack.raised for stack in _stacks(traceback) if stack.raised]


def _last_frames(stacks: list[_Stack], *, packages_count: bool) -> list[Frame]:
    shown = []
    for stack in stacks:
        if kept := [frame for frame in stack.frames if _is_own(frame.file, packages_count=packages_count)]:
            kept[-1].raised = stack.raised if len(stacks) > 1 else ""
            shown.append(kept[-_FRAMES_PER_EXCEPTION:])
    if len(shown) > _EXCEPTIONS:  # Keep the first exception and the last ones.
        del shown[1 : 1 - _EXCEPTIONS]
    return [frame for frames in shown for frame in frames]


def _is_own(file: str, *, packages_count: bool) -> bool:
    path = file.replace("\\", "/")
    if _RUNWATCH.search(path):
        return False
    if _PACKAGE.search(path):
        return packages_count
    is_windows_library = "\\" in file and any(
        module in sys.stdlib_module_names and (folder == "Lib" or _WINDOWS_PYTHON.search(path))
        for folder, module in _WINDOWS_LIBRARY.findall(path)
    )
    return not (is_windows_library or _RUNTIME.search(path))


def _stacks(traceback: str) -> list[_Stack]:
    lines = [line[:_LONGEST_LINE] for line in traceback.splitlines()]
    return _python_stacks(lines) or _node_stacks(lines)


def _python_stacks(lines: list[str]) -> list[_Stack]:
    stacks: list[_Stack] = []
    is_open, margin = False, 0
    for line in lines:
        if line.endswith(_HEADER):
            is_open, margin = False, len(_MARGIN.findall(line)[0])
        text = line[margin:]
        if (found := _PYTHON_FRAME.fullmatch(text)) is not None:
            if not is_open:
                stacks.append(_Stack())
            is_open = True
            stacks[-1].frames.append(Frame(found["file"], int(found["line"]), found["function"] or ""))
        elif is_open and text.startswith("    "):
            frame = stacks[-1].frames[-1]
            frame.code = frame.code or text.strip()
        elif is_open and text[:1].strip():
            is_open, stacks[-1].raised = False, text
    return stacks


def _node_stacks(lines: list[str]) -> list[_Stack]:
    found = filter(None, map(_NODE_FRAME.fullmatch, lines))
    frames = [Frame(frame["file"], int(frame["line"]), frame["function"] or "") for frame in found]
    return [_Stack(frames[::-1])] if frames else []
