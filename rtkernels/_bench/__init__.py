"""The benchmark's suites.

Each is a module with `contests(device) -> dict[str, Callable[[], Contest]]`: row names, and how to
build each row's inputs and contenders. It leaves out the peers, or rows, that cannot run here.
"""

SUITES = ("attention", "roi", "boxes", "forms", "filters", "startup", "onnx", "models")
DEFAULT_SUITES = SUITES[:3]  # those with peers; the others take several times as long
