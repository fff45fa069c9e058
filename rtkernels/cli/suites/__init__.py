"""The benchmark's suites that are no one operator's. Those take several times as long as the records' own.

Each is a module with `contests(device) -> Rows`. It leaves out the peers, or rows, that cannot run here.
"""

SUITES = ("forms", "filters", "startup", "kernels", "extensions", "onnx", "models", "deformable")
