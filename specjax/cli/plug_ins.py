"""Finding a user's own code by its `module:name`."""

import importlib
import operator
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from specjax.checker.subject import built


def names_code(text: str) -> bool:
    """Whether `text` is a `module:name`, and not a hub id or a folder."""
    return ":" in text and not Path(text).is_dir()


def find(text: str) -> Any:
    module, name = _module(text), text.rpartition(":")[2]
    try:
        return operator.attrgetter(name)(module)
    except AttributeError as error:
        raise ValueError(f"the module {module.__name__} has no {name}") from error


def source(text: str) -> bytes:
    """The file of the module that `text` names, if it has one."""
    path = Path(getattr(_module(text), "__file__", None) or "")
    return path.read_bytes() if path.is_file() else b""


def _module(text: str) -> ModuleType:
    """It may be in the current folder, or be given as the path of a .py file."""
    module, _, name = text.rpartition(":")
    if not module or not name or (module.startswith(".") and not module.endswith(".py")):
        raise ValueError(f"{text!r} is not of the form module:name")
    folder, is_file = Path.cwd(), module.endswith(".py")
    if is_file:
        if not (path := Path(module).expanduser().resolve()).is_file():
            raise ValueError(f"there is no file {module}")
        folder, module = path.parent, path.stem
    sys.path.insert(0, str(folder))
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ValueError(f"cannot import {module}: {error}") from error
    if is_file and getattr(found, "__file__", None) != str(path):
        raise ValueError(f"another module is already named {module}; rename {path.name}")
    return found


def instance(text: str, kind: type) -> Any:
    """What `text` names, or what that gives when it is called."""
    found = find(text)
    if callable(found) and not isinstance(found, kind):
        found = built(found)
    if not isinstance(found, kind):
        raise ValueError(f"{text} is no {kind.__name__}")
    return found


def function(text: str) -> Any:
    if not callable(found := find(text)):
        raise ValueError(f"{text} is no function")
    return found
