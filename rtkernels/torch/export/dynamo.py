"""Our operators in the default exporter."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from onnxscript import evaluator, ir
from torch.onnx._internal.exporter._registration import ONNXRegistry

from rtkernels.onnx._form import current_form
from rtkernels.onnx._graph import Graph, dtype_name
from rtkernels.torch.export.translations import TRANSLATIONS


@functools.cache
def install() -> None:
    """Make the exporter's registry learn an operator of ours when it is asked for one that it lacks.

    The public ways fall short: `custom_translation_table` is one more argument to every export, and
    `torch.onnx.ops.symbolic` can write neither a Loop nor into a finished ExportedProgram. Nor would a
    registration in advance do, since the registry is made before the model's first call imports us.
    """
    look_up = ONNXRegistry.get_decomps

    @functools.wraps(look_up)
    def get_decomps(registry: ONNXRegistry, target: Any) -> Any:
        name = getattr(getattr(target, "_schema", None), "name", None)
        if name in TRANSLATIONS and not look_up(registry, target):
            calls = itertools.count()

            def translate(*arguments: Any) -> Any:
                return _translate(name, arguments, calls)

            registry.register_op(target, translate)
        return look_up(registry, target)

    ONNXRegistry.get_decomps = get_decomps  # type: ignore[method-assign,assignment]


def _translate(name: str, arguments: tuple[Any, ...], calls: Iterator[int]) -> ir.Value:
    recorder: Any = evaluator.default()
    opset = recorder.opset.version
    graph = Graph(opset, f"{name.replace('::', '_')}_{next(calls)}", current_form.get())
    outside: dict[str, ir.Value] = {}

    def enter(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [enter(item) for item in argument]
        if not isinstance(argument, ir.Value):
            return argument
        key = f"input{len(outside)}"
        outside[key] = argument
        return graph.input(key, dtype_name(int(argument.dtype or ir.DataType.INT64)))

    written = ir.serde.deserialize_graph(graph.finish(TRANSLATIONS[name](*enter(arguments))))
    for placeholder in written.inputs:
        for node, index in tuple(placeholder.uses()):
            node.replace_input_with(index, outside[str(placeholder.name)])
    for node in ir.traversal.RecursiveGraphIterator(written):
        node.version = 1 if node.domain else opset
    output, nodes = written.outputs.pop(), list(written)
    written.remove(nodes)
    recorder.nodes.extend(nodes)
    return output
