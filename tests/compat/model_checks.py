import collections
import contextlib

import torch


@contextlib.contextmanager
def operator_calls():
    """Counts by name, filled in on exit, of the torch operators called inside."""
    counts = collections.Counter()
    with torch.autograd.profiler.profile() as profile:
        yield counts
    counts.update(event.name for event in profile.function_events)


def assert_same_gradients(actual, expected):
    """Each to 0.1%, but for those that are zero in theory (a bias before a norm) and hold only rounding."""
    rounding = 1e-6 * max(gradient.norm() for gradient in expected.values())
    assert actual.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (actual[name] - gradient).norm() <= 1e-3 * gradient.norm() + rounding, name
