"""CUDA kernels on the CPU: beside plain Numba loops, beside NVIDIA Warp, and beside our own CPU kernels."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from rtkernels.cli.suites.kernels import editing, jobs
from rtkernels.runtime import route
from rtkernels.tune import rows
from rtkernels.tune.timing import Contest
from rtkernels.verify import backends
from rtkernels.verify.calls import Call
from rtkernels.verify.records import workload


def _beside_loops(name: str) -> Contest:
    import numba

    from rtkernels import lab
    from rtkernels.cli.suites.kernels import loops

    job, kernel, threads = jobs.job(name), lab.Kernel(jobs.SOURCE, name), torch.get_num_threads()

    def translated(*arguments: Any) -> None:
        """On tensors, so that it takes torch's thread count."""
        given = [torch.from_numpy(each) if hasattr(each, "shape") else each for each in arguments]
        kernel(*given, blocks=job.blocks, threads=job.threads)

    def plain(*arguments: Any) -> None:
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        getattr(loops, name)(*arguments)

    contenders = {"rtkernels": translated, "plain Numba loop": plain}
    if (in_warp := rows.optional(f"{__name__}.in_warp")) and hasattr(in_warp, name):
        contenders["Warp"] = in_warp.launcher(getattr(in_warp, name))
    return Contest({label: job.runner(function) for label, function in contenders.items()})


def _beside_its_twin(_: str, call: Call, training: bool) -> Contest:
    run = call.runner(training)

    def translated() -> Any:
        with route.choose(route.TRANSLATOR):
            return run()

    return Contest({"rtkernels": run, "its CUDA, translated": translated}, rows.tolerance(training))


def contests(device: str) -> rows.Rows:
    if device != "cpu" or not backends.status("emulator").works:
        return {}
    twins = {f"translated {name}": partial(workload, name) for name in ("decoder", "volume", "warp")}
    return {
        **{f"kernel {name}": partial(_beside_loops, name) for name in jobs.NAMES},
        "kernel edit": lambda: editing.timings(bool(rows.optional("warp"))),
        **rows.each_pass(twins, _beside_its_twin, device),
    }
