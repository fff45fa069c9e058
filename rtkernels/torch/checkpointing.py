"""Makes a checkpoint recompute its forward pass on the route that it first took.

The recomputation runs during backward: outside the `with` block that chose the route, or inside another,
and for CUDA on another thread.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rtkernels.runtime import route
from rtkernels.torch import private


class _OnRoute:
    def __init__(self, function: Callable[..., Any], chosen: str) -> None:
        self.function: Any = function.function if isinstance(function, _OnRoute) else function
        self.route = chosen

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer, route.current.route = route.current.route, self.route
        try:
            return self.function(*args, **kwargs)
        finally:
            route.current.route = outer


@private.hidden_from_dynamo
def settle_route() -> str:
    """Ties the checkpoints that are running their forward pass to the current route, which it returns.

    It is called for each operator off the default route, and as each block ends. So a checkpoint ends up
    with the route around it, and not that of a block inside it.
    """
    chosen, running = route.current.route, []
    for owner, attribute, recomputing in private.checkpoints_around(_OnRoute.__call__.__code__):
        if recomputing:  # and not tied, so its forward pass took the default route
            chosen = route.DEFAULT
            break
        running.append((owner, attribute))
    for owner, attribute in running:
        if hasattr(owner, attribute):
            setattr(owner, attribute, _OnRoute(getattr(owner, attribute), chosen))
        elif chosen != route.DEFAULT:
            raise RuntimeError(
                "with this torch, a checkpoint cannot follow the `with` block around it (rtkernels.backend, "
                "a Sampler or a Variant); pass it use_reentrant=True"
            )
    return chosen
