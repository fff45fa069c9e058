"""Replaces the custom nodes of an ONNX model by standard ones, and leaves the rest as it is."""

import itertools
import os
from collections import ChainMap
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx
import onnx.inliner
import onnx.version_converter
from onnx import helper

from rtkernels.onnx._files import read_model, tensors_in, write_model
from rtkernels.onnx._graph import OLDEST_OPSET, Graph, dtype_name
from rtkernels.onnx._node import CustomNode
from rtkernels.ops import registry

_DEFAULT_DOMAINS = ("", "ai.onnx")
_LOWERED = {
    (domain, node.op_type): node
    for node in registry.defined_in("onnx", CustomNode)
    for domain in node.domains
}
_SMALL_TENSOR = 1024  # bytes; type inference has no use for the contents of larger ones


def convert_file(source: Path, target: Path, form: str, keep_unknown: bool) -> int:
    if target.exists() and not target.is_file():
        raise ValueError(f"can't write {target}: it is a folder or a device, not a file")
    if not Path(os.path.realpath(target)).parent.is_dir():
        raise ValueError(f"can't write {target}: its folder does not exist")
    try:
        model, count = _convert_model(read_model(source), form, keep_unknown)
        write_model(model, source, target)
    except ValueError as error:
        raise ValueError(f"can't convert {source}: {error}") from error
    return count


def _convert_model(model: onnx.ModelProto, form: str, keep_unknown: bool) -> tuple[onnx.ModelProto, int]:
    if not keep_unknown:
        _refuse_unknown(model, form)
    if any(_lowerable(model, function.node, form) for function in model.functions):
        # A function has no types of its own, and its nodes' attributes may be the caller's.
        model = onnx.inliner.inline_local_functions(model)
    count = len(_lowerable(model, model.graph.node, form))
    if count:
        model, opset = _with_usable_opset(model)
        _Rewriter(model, opset, form).rewrite(model.graph, _typed_twin(model).graph, ChainMap())
        used = {node.domain for node in _all_nodes(model)}
        for entry in list(model.opset_import):
            if entry.domain not in used and any(entry.domain == domain for domain, _ in _LOWERED):
                model.opset_import.remove(entry)
    _check(model)
    return model, count


def _subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def _walk(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in _subgraphs(node):
            yield from _walk(graph.node)


def _all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return _walk([*model.graph.node, *(node for function in model.functions for node in function.node)])


def _lowered(model: onnx.ModelProto, form: str) -> dict[tuple[str, str], CustomNode]:
    """The nodes to replace: those that we can, unless the model defines them itself."""
    own = {(function.domain, function.name) for function in model.functions}
    return {
        key: node
        for key, node in _LOWERED.items()
        if key not in own and not (node.needs_loop and form == "no-loop")
    }


def _lowerable(model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], form: str) -> list[onnx.NodeProto]:
    lowered = _lowered(model, form)
    return [node for node in _walk(nodes) if (node.domain, node.op_type) in lowered]


def _describe(node: onnx.NodeProto) -> str:
    kind = f"{node.domain}::{node.op_type}" if node.domain else node.op_type
    return f"{kind} (node {node.name or ', '.join(node.output)!r})"


def _is_standard(node: onnx.NodeProto) -> bool:
    return onnx.defs.has(node.op_type, "" if node.domain in _DEFAULT_DOMAINS else node.domain)


def _refuse_unknown(model: onnx.ModelProto, form: str) -> None:
    known = {*_lowered(model, form), *((function.domain, function.name) for function in model.functions)}
    unknown: dict[tuple[str, str], str] = {}
    for node in _all_nodes(model):
        if (node.domain, node.op_type) not in known and not _is_standard(node):
            unknown.setdefault((node.domain, node.op_type), _describe(node))
    if unknown:
        raise ValueError(
            f"rtkernels knows no standard form of {', '.join(unknown.values())}"
            f"{' without Loop' if form == 'no-loop' else ''}; "
            "--keep-unknown (keep_unknown=True) converts the rest and leaves such nodes in place"
        )


def _with_usable_opset(model: onnx.ModelProto) -> tuple[onnx.ModelProto, int]:
    opset = next((entry.version for entry in model.opset_import if entry.domain in _DEFAULT_DOMAINS), None)
    if opset is None:
        model.opset_import.add(domain="", version=OLDEST_OPSET)
    elif opset < OLDEST_OPSET:
        try:
            model = onnx.version_converter.convert_version(model, OLDEST_OPSET)
        except (
            RuntimeError,
            onnx.version_converter.ConvertError,
            onnx.shape_inference.InferenceError,
        ) as error:
            raise ValueError(f"its opset {opset} can't be raised to {OLDEST_OPSET}: {error}") from error
    return model, max(opset or 0, OLDEST_OPSET)


def _skeleton(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with the same nodes, in which large and external weights are typed placeholders."""
    twin = onnx.ModelProto()
    twin.CopyFrom(model)
    for tensor in tensors_in(twin):
        if tensor.data_location == onnx.TensorProto.EXTERNAL or len(tensor.raw_data) > _SMALL_TENSOR:
            tensor.CopyFrom(onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=[0]))
    return twin


def _typed_twin(model: onnx.ModelProto) -> onnx.ModelProto:
    """A skeleton whose values have their element types, past custom nodes too. Its shapes mean nothing."""
    twin = _skeleton(model)
    for node in _lowerable(twin, twin.graph.node, "standard"):
        gives_indices = _LOWERED[node.domain, node.op_type].signatures[0][-1] == "int64"
        stand_in = "Shape" if gives_indices else "Identity"
        node.CopyFrom(helper.make_node(stand_in, node.input[:1], node.output[:1]))
    inner = [graph for node in _walk(twin.graph.node) for graph in _subgraphs(node)]
    for graph in (twin.graph, *inner):
        # With shapes unknown, no false clash between them can stop a type from being passed on.
        weights = {tensor.name: tensor.data_type for tensor in graph.initializer}
        del graph.initializer[:]
        twin.graph.input.extend(helper.make_tensor_value_info(*item, None) for item in weights.items())
        for info in (*graph.input, *graph.output, *graph.value_info):
            if info.type.HasField("tensor_type"):
                info.type.tensor_type.ClearField("shape")
    try:
        return onnx.shape_inference.infer_shapes(twin)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return twin


def _check(model: onnx.ModelProto) -> None:
    """Refuse a graph that is damaged though it parses."""
    twin = _skeleton(model)
    twin.ir_version = min(twin.ir_version, onnx.IR_VERSION)
    twin.graph.name = twin.graph.name or "graph"
    for info in (*twin.graph.input, *twin.graph.output):
        if info.type.HasField("tensor_type"):  # the checker asks for a rank, which no runtime needs
            info.type.tensor_type.shape.SetInParent()
    for node in _walk(twin.graph.node):
        if node.domain in _DEFAULT_DOMAINS and not _is_standard(node):
            node.domain = "unknown"
    twin.opset_import.add(domain="unknown", version=1)
    try:
        onnx.checker.check_model(twin)
    except onnx.checker.ValidationError as error:
        raise ValueError(f"it is damaged: {' '.join(str(error).split())}") from error


class _Rewriter:
    def __init__(self, model: onnx.ModelProto, opset: int, form: str) -> None:
        self._opset, self._form, self._lowered = opset, form, _lowered(model, form)
        names = {name for node in _walk(model.graph.node) for name in (node.name, *node.input, *node.output)}
        taken = {name.partition("/")[0] for name in names}
        candidates = (f"rtkernels_{number}" for number in itertools.count())
        self._prefixes = (prefix for prefix in candidates if prefix not in taken)

    def rewrite(self, graph: onnx.GraphProto, twin: onnx.GraphProto, outer_types: ChainMap[str, int]) -> None:
        infos = (*twin.value_info, *twin.output, *twin.input)
        found = {
            info.name: info.type.tensor_type.elem_type for info in infos if info.type.tensor_type.elem_type
        }
        types = outer_types.new_child(found | {tensor.name: tensor.data_type for tensor in graph.initializer})
        for position in reversed(range(len(graph.node))):
            node = graph.node[position]
            if spec := self._lowered.get((node.domain, node.op_type)):
                try:
                    replacement = self._lower(node, spec, types)
                except (TypeError, ValueError) as error:
                    raise ValueError(f"{_describe(node)}: {error}") from error
                del graph.node[position]
                for offset, new_node in enumerate(replacement):
                    graph.node.insert(position + offset, new_node)
            else:
                for inner, inner_twin in zip(_subgraphs(node), _subgraphs(twin.node[position]), strict=True):
                    self.rewrite(inner, inner_twin, types)

    def _lower(
        self, node: onnx.NodeProto, spec: CustomNode, types: ChainMap[str, int]
    ) -> list[onnx.NodeProto]:
        *usual_dtypes, _ = spec.signatures[0]
        names = list(node.input)
        if spec.last_is_optional and not any(names[len(usual_dtypes) - 1 :]):
            usual_dtypes.pop()
            del names[len(usual_dtypes) :]
        if len(names) != len(usual_dtypes) or not all(names) or len(node.output) != 1:
            raise ValueError(
                f"it has inputs {list(node.input)} and outputs {list(node.output)}; "
                f"expected {len(usual_dtypes)} inputs and 1 output"
            )
        given = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        for name, kind in spec.attributes.items():
            if not isinstance(given.get(name), int | float if kind is float else kind):
                raise ValueError(f"it has no {kind.__name__} attribute {name!r}")

        graph = Graph(self._opset, next(self._prefixes), self._form)
        # A type is unknown only after a node that is. mmdeploy's own kernels take just the usual ones.
        inputs = [
            graph.input(name, dtype_name(types[name]) if name in types else usual)
            for name, usual in zip(names, usual_dtypes, strict=True)
        ]
        lowered = graph.finish(spec.lower(*inputs, **{name: given[name] for name in spec.attributes}))
        return [*lowered.node, helper.make_node("Identity", [lowered.output[0].name], node.output, node.name)]
