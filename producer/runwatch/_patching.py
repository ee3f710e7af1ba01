"""Wrapping other libraries' methods, without importing those libraries ourselves."""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from inspect import iscoroutinefunction
from types import FrameType, ModuleType
from typing import Any

from runwatch._guard import guarded

Patch = Callable[[Any], None]


def wrap(owner: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a method by the decorated function, which gets the original as its first argument."""

    def replace(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        def method(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        async def async_method(*args: Any, **kwargs: Any) -> Any:
            return await wrapper(original, *args, **kwargs)

        setattr(owner, name, functools.wraps(original)(async_method if iscoroutinefunction(original) else method))

    return replace


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def when_imported(patches: dict[str, Patch]) -> None:
    """Apply each patch to its module, now or when the host imports it."""
    waiting = {}
    for name, patch in patches.items():
        if (module := sys.modules.get(name)) is not None:
            guarded(patch)(module)
        else:
            waiting[name] = guarded(patch)
    sys.meta_path.insert(0, _Watcher(waiting))


class _Watcher:
    """A finder that lets the others find a module, and adds a step to its loading."""

    def __init__(self, waiting: dict[str, Any]) -> None:
        self._waiting = waiting
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._waiting or name in self._searching:  # another hook like this one may ask us in turn
            return None
        self._searching.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._searching.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _PatchingLoader(spec.loader, self._waiting)  # type: ignore[assignment]
        return spec


class _PatchingLoader:
    def __init__(self, loader: Any, waiting: dict[str, Any]) -> None:
        self._loader = loader
        self._waiting = waiting

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if patch := self._waiting.pop(name, None):
            patch(module)
