"""What every function that stands in for compiled code does on being called."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rtkernels.arrays.recording import cannot_record, is_recording
from rtkernels.arrays.recording import overwrite as overwrite
from rtkernels.arrays.recording import recordable as recordable
from rtkernels.arrays.untraced import untraced
from rtkernels.ext._routing import unrouted

_LOG = logging.getLogger("rtkernels.compat")


def logged(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Log a failure before raising it: Mask2Former, for one, swallows it and takes a slow path."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            _LOG.error("rtkernels' %s failed: %s: %s", name, type(error).__name__, error)
            raise

    vars(call)["stands_in_for"] = name
    return call


def _extension_function(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`logged`, and opaque to torch.compile as a compiled function is.

    Tracers and exporters see into it if it is `recordable`, and otherwise get an error.
    """

    def refuse(*_args: Any, **_kwargs: Any) -> Any:
        raise cannot_record(name)

    opaque = untraced(logged(name, unrouted(function)))
    recorded = logged(name, function if getattr(function, "recordable", False) else refuse)

    @functools.wraps(opaque)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (recorded if is_recording() else opaque)(*args, **kwargs)

    return call


def offer(module: ModuleType, *functions: Callable[..., Any], **renamed: Callable[..., Any]) -> None:
    """Makes these the functions of an extension."""
    for name, function in ({function.__name__: function for function in functions} | renamed).items():
        setattr(module, name, _extension_function(f"{module.__name__}.{name}", function))


def replacing(**functions: Callable[..., Any]) -> Callable[[ModuleType], None]:
    """A step that puts these functions, `logged`, in place of a module's own."""
    return lambda module: vars(module).update({name: logged(name, ours) for name, ours in functions.items()})
