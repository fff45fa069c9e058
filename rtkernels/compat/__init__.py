"""Run other packages' models on rtkernels, without their compiled extensions.

Importing this package loads neither torch nor any of the packages that it serves.
"""

from rtkernels.compat._install import install
from rtkernels.compat._patch import Patch, patch

__all__ = ["Patch", "install", "patch"]
