"""The user's own code: the files of a config, and the modules that are not installed."""

import contextlib
import functools
import hashlib
import importlib.abc
import importlib.util
import inspect
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

_PACKAGE = Path(__file__).parent
_NOT_THE_USERS = (
    sysconfig.get_path("stdlib") + os.sep,
    str(_PACKAGE) + os.sep,
    str(_PACKAGE.parent / "tools" / "train_net.py"),
)
_INSTALLED = {"site-packages", "dist-packages"}


class Source(NamedTuple):
    path: str  # where the user has it
    text: bytes
    module: str | None = None  # the name by which it is imported. None for a config's file


@dataclass
class Code(importlib.abc.MetaPathFinder):
    """The texts that a process runs. Those that it is made with stand in for the user's files.

    Each keeps its own `__file__`, so it still finds the data and the extensions beside it.
    """

    config_texts: dict[str, str] = field(default_factory=dict)  # by path. `load_config` adds to it
    modules: dict[str, Source] = field(default_factory=dict)  # by a name such as "pack/heads.py"
    _read_from_disk: set[str] = field(default_factory=set)

    def sources(self) -> dict[str, Source]:
        """All files by their names, which a moved checkout keeps. It adds new imports first."""
        for name, (path, module) in _imported().items():
            if name not in self._read_from_disk:
                self._read_from_disk.add(name)
                with contextlib.suppress(OSError):
                    self.modules[name] = Source(path, Path(path).read_bytes(), module)
        sources = dict(self.modules)
        for path, text in self.config_texts.items():
            name = os.path.relpath(path)
            if name.startswith("..") or name in sources:
                name = os.path.abspath(path).lstrip("/")
            sources[name] = Source(path, text.encode())
        return sources

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """Have `import` take these modules, whatever has become of their files."""
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]

    def run(self, path: str, name: str) -> None:
        """Run the script at `path` as the main module, with `name` as its `__name__`."""
        if not (found := [source for source in self.modules.values() if source.path == path]):
            found = [Source(path, Path(path).read_bytes(), "__main__")]
            self.modules[Path(path).name] = found[0]
        loader, module = _Loader(path, found[0].text), ModuleType(name)
        vars(module).update(__file__=path, __loader__=loader)
        sys.modules["__main__"] = sys.modules["__mp_main__"] = module
        exec(loader.source_to_code(found[0].text, path), vars(module))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        kept = {str(source.module): source for source in self.modules.values()}
        if name in kept:
            origin = kept[name].path
            if not os.path.exists(origin):  # the checkout may have moved
                origin = getattr(PathFinder.find_spec(name, path), "origin", None) or origin
            loader = _Loader(origin, kept[name].text)
            return importlib.util.spec_from_file_location(name, origin, loader=loader)
        is_a_parent = any(module.startswith(f"{name}.") for module in kept)
        if is_a_parent and not PathFinder.find_spec(name, path):  # a directory with no __init__.py
            return ModuleSpec(name, None, is_package=True)
        return None


class _Loader(importlib.abc.SourceLoader):
    def __init__(self, path: str, text: bytes) -> None:
        self.path, self.text = path, text
        show_in_tracebacks(path, importlib.util.decode_source(text))

    def get_filename(self, name: str) -> str:
        return self.path

    def get_data(self, path: str) -> bytes:
        return self.text if path == self.path else Path(path).read_bytes()


def show_in_tracebacks(path: str, text: str) -> None:
    """Have tracebacks and `inspect` take `text` for the file at `path`."""
    linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path


def digest(text: bytes) -> str:
    return hashlib.sha256(text.replace(b"\r\n", b"\n")).hexdigest()[:16]


@functools.cache
def is_the_users(path: str) -> bool:
    is_installed = path.startswith(_NOT_THE_USERS) or _INSTALLED & set(path.split(os.sep))
    return not is_installed and path.endswith(".py")


def _imported() -> dict[str, tuple[str, str]]:
    """The path and the name of each of the user's modules that Python has read from disk."""
    found = {}
    for name, module in sys.modules.copy().items():
        has_variables = type(module) is type(sys) or inspect.getattr_static(module, "__dict__", 0)
        attributes = vars(module) if has_variables else {}
        path, loader = attributes.get("__file__"), attributes.get("__loader__")
        if isinstance(path, str) and type(loader) is not _Loader:
            path, name = os.path.abspath(path), attributes.get("__name__", name)
            if is_the_users(path):
                depth = name.count(".") + 1 + path.endswith("__init__.py")
                found["/".join(Path(path).parts[-depth:])] = path, name
    return found
