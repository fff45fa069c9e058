"""Stand-ins for the functions that we don't have."""

from collections.abc import Callable
from typing import Any, NoReturn


def stand_in(
    extension: str, function: str, available: list[str], advice: str = ""
) -> Callable[..., NoReturn]:
    def missing(*_args: Any, **_kwargs: Any) -> NoReturn:
        lack = f"{extension}.{function} is not implemented by rtkernels."
        raise NotImplementedError(f"{lack} {advice}It has {', '.join(available)}.")

    missing.__name__ = missing.__qualname__ = function
    return missing
