"""Carries a `with` block's route into the threads that work for it, such as those of `nn.DataParallel`.

Python tells a thread nothing of who started it, so `Thread.start` and `ThreadPoolExecutor.submit` are
wrapped. Outside a block, each wrapper only calls what it wraps.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rtkernels.runtime import route


def _start_on_loan(start: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(start)
    def start_thread(thread: threading.Thread) -> None:
        if route.current.route != route.DEFAULT and thread.ident is None:
            route.lend_to(thread)
        start(thread)

    return start_thread


def _submit_on_route(submit: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(submit)
    def submit_task(executor: Any, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        chosen = route.current.route
        if chosen == route.DEFAULT:
            return submit(executor, task, *args, **kwargs)
        route.expect_block_open()
        # The task takes the route. A worker that starts now must not, since it serves later tasks too.
        return route.run_on(route.DEFAULT, submit, executor, route.run_on, chosen, task, *args, **kwargs)

    return submit_task


@functools.cache
def install() -> None:
    threading.Thread.start = _start_on_loan(threading.Thread.start)  # type: ignore[method-assign]
    ThreadPoolExecutor.submit = _submit_on_route(ThreadPoolExecutor.submit)  # type: ignore[method-assign]
