"""Finds the optimizer class that a YAML file names, and runs the Python that defines it."""

import contextlib
import importlib
import linecache
import sys
import traceback
import types
from collections.abc import Iterator
from pathlib import Path

from tbegen.errors import SpecError, TbegenError
from tbegen.spec.optimizer import Optimizer
from tbegen.spec.yaml_file import Node


class ClassFinder:
    """Resolves `file.py:Class`, `module:Class` and the names of built-in optimizers."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[Path, types.ModuleType] = {}

    def find(self, node: Node) -> type[Optimizer] | None:
        if node.is_blank:
            raise node.mismatch("a name such as rowwise_adagrad, or none for the lookup alone")
        if node.is_null or node.text().lower() == "none":
            return None
        text = node.text()
        source, separator, name = map(str.strip, text.rpartition(":" if ":" in text else "."))
        if not separator:
            return _built_in(node)
        if text.endswith(".py") or not name.isidentifier():
            raise node.mismatch("a file and the class in it, such as my_optimizers.py:Lion")
        module = self._run(node, source) if source.endswith(".py") else self._import(node, source)
        classes = {key: value for key, value in vars(module).items() if _is_optimizer(value)}
        cls = getattr(module, name, None)
        if not _is_optimizer(cls):
            remedy = f"use one of {', '.join(classes)}" if classes else "define one there"
            if source.partition(".")[0] == "torch" and not source.endswith(".py"):
                built_in = ", ".join(_built_in_module().__all__)
                remedy = f"torch's optimizers cannot be compiled, so use one of {built_in}"
            raise node.error(f"{source} has no tbegen.Optimizer subclass named {name!r}; {remedy}")
        return cls

    def _import(self, node: Node, name: str) -> types.ModuleType:
        if not all(map(str.isidentifier, name.split("."))):
            raise node.mismatch("a .py file or a module, then a colon and the class")
        with self._importing(node, name, self._folder):
            return importlib.import_module(name)

    def _run(self, node: Node, name: str) -> types.ModuleType:
        """Always from source: Python's bytecode cache misses an edit made within the second."""
        with self._importing(node, name, self._folder):
            path = (self._folder / Path(name).expanduser()).resolve()
            exists = path.is_file()
        if not exists:
            raise node.error(f"there is no file {path}; give its path relative to this spec")
        if path not in self._files:
            # Under a name that cannot hide a real module, even for a file called torch.py.
            module = types.ModuleType(f"_tbegen_spec_{len(sys.modules)}_{path.stem}")
            module.__file__ = str(path)
            sys.modules[module.__name__] = self._files[path] = module
            linecache.checkcache(str(path))
            with self._importing(node, name, path.parent):
                exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        return self._files[path]

    @staticmethod
    @contextlib.contextmanager
    def _importing(node: Node, name: str, folder: Path) -> Iterator[None]:
        sys.path.append(str(folder))
        importlib.invalidate_caches()
        try:
            yield
        except (Exception, SystemExit) as error:
            raise node.error(f"cannot import {name}: {_describe(error)}") from None
        finally:
            with contextlib.suppress(ValueError):
                sys.path.remove(str(folder))


def _built_in_module() -> types.ModuleType:
    return importlib.import_module("tbegen.optim")  # a later layer, so only by name and on demand


def _built_in(node: Node) -> type[Optimizer]:
    optim = _built_in_module()
    try:
        cls: type[Optimizer] = getattr(optim, node.choice(optim.__all__))
    except SpecError as error:
        raise SpecError(f"{error}, or your own class as in my_optimizers.py:Lion") from None
    return cls


def _is_optimizer(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer


def _describe(error: BaseException) -> str:
    """The error, at the last line of the user's own code that led to it."""
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}: {error.msg}; correct that line"
    cause = str(error) if isinstance(error, TbegenError) else f"{type(error).__name__}: {error}"
    frames = traceback.extract_tb(error.__traceback__)
    first = next((frame for frame in frames if frame.name == "<module>"), None)
    if first is None:
        return f"{cause}; name a module that is installed or beside this spec, or a .py file"
    folder = Path(first.filename).parent
    last = [frame for frame in frames if Path(frame.filename).parent == folder][-1]
    remedy = "" if isinstance(error, TbegenError) else "; correct that line"
    return f"{last.filename}:{last.lineno}: {cause}{remedy}"
