"""Private: arrays, compilation and launching. Knows no operator and no framework."""

from rtkernels.runtime import forks  # noqa: F401  (its hooks must precede any lazy import)
