"""Stock runtimes for an ONNX file. Each gives a function from a dict of arrays to a list of arrays."""

import sys

import onnxruntime


def in_onnxruntime(path):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)


def in_openvino(path):
    # Importing OpenVINO reports to Intel, unless this package is missing. Then it takes a stub.
    sys.modules["openvino_telemetry"] = None
    import openvino
    from openvino.tools.ovc import telemetry_utils

    assert telemetry_utils.tm.__name__.endswith("telemetry_stub")
    # Its default is half precision where the CPU has that.
    model = openvino.Core().compile_model(str(path), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda feeds: list(model(feeds).to_tuple())


RUNTIMES = {"onnxruntime": in_onnxruntime, "openvino": in_openvino}
