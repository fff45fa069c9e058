"""Writes ONNX nodes from Python expressions, for any opset from 11 on.

Writing for the model's own opset spares `convert` and the exporters a version conversion of the whole
model, which is the step that fails most often.

Users convert finished files to float16, which turns every float32 here into float16. So counts and indices
stay integers, no product of two lengths is formed in float32, and no test relies on two floats being equal
after different nodes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OLDEST_OPSET = 11

_ELEMENT_TYPES: dict[str, int] = {
    "bool": onnx.TensorProto.BOOL,
    "int8": onnx.TensorProto.INT8,
    "uint8": onnx.TensorProto.UINT8,
    "int16": onnx.TensorProto.INT16,
    "int32": onnx.TensorProto.INT32,
    "int64": onnx.TensorProto.INT64,
    "float16": onnx.TensorProto.FLOAT16,
    "bfloat16": onnx.TensorProto.BFLOAT16,
    "float32": onnx.TensorProto.FLOAT,
    "float64": onnx.TensorProto.DOUBLE,
}


def dtype_name(element_type: int) -> str:
    """Our name for an ONNX element type."""
    names = {number: name for name, number in _ELEMENT_TYPES.items()}
    return names.get(element_type) or onnx.TensorProto.DataType.Name(element_type).lower()


def _binary(op_type: str, *, swap: bool = False, dtype: str | None = None) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        operands = (self, self.graph.value(other, self.dtype))
        return self.graph.op(op_type, *(operands[::-1] if swap else operands), dtype=dtype)

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a graph. A Python number beside it takes its dtype; `/` truncates on integers."""

    graph: Graph
    name: str
    dtype: str
    example_shape: tuple[int | None, ...] = ()  # of an exporter's input, as far as it is known

    __add__ = __radd__ = _binary("Add")
    __mul__ = __rmul__ = _binary("Mul")
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", swap=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", swap=True)
    __lt__, __gt__ = _binary("Less", dtype="bool"), _binary("Greater", dtype="bool")
    __and__, __or__ = _binary("And"), _binary("Or")
    equals = _binary("Equal", dtype="bool")

    def __ge__(self, other: Any) -> Value:
        return (self > other) | self.equals(other)

    def __invert__(self) -> Value:
        return self.apply("Not")

    def apply(self, op_type: str, **attributes: Any) -> Value:
        return self.graph.op(op_type, self, **attributes)

    def cast(self, dtype: str) -> Value:
        return self if dtype == self.dtype else self.apply("Cast", dtype=dtype, to=_ELEMENT_TYPES[dtype])

    def where(self, condition: Value, otherwise: Any) -> Value:
        otherwise = self.graph.value(otherwise, self.dtype)
        return self.graph.op("Where", condition, self, otherwise, dtype=self.dtype)

    def at_least(self, bound: Any) -> Value:
        bound = self.graph.value(bound, self.dtype)
        return self.graph.op("Max", self, bound) if self._has_min_max() else bound.where(self < bound, self)

    def at_most(self, bound: Any) -> Value:
        bound = self.graph.value(bound, self.dtype)
        return self.graph.op("Min", self, bound) if self._has_min_max() else bound.where(self > bound, self)

    def clip(self, low: Any, high: Any) -> Value:
        """Between two scalars. What NaN gives is up to the runtime."""
        if self.dtype != "float32":  # Clip's only type in older runtimes
            return self.at_least(low).at_most(high)
        return self.graph.op("Clip", self, *(self.graph.value(bound, self.dtype) for bound in (low, high)))

    def _has_min_max(self) -> bool:
        # ONNX Runtime's float16 converter keeps Min and Max in float32, and breaks a Loop that holds one.
        return self.graph.opset >= 12 if self.dtype.startswith("int") else self.dtype != "float32"

    def is_finite(self) -> Value:
        return self.apply("Abs") < np.inf

    def sum(self, axis: int | None = None) -> Value:
        if axis is None:
            return self.apply("ReduceSum", keepdims=0)
        return self._along("ReduceSum", [axis], keepdims=0)

    def sums_before(self) -> Value:
        """In a short vector, each entry's predecessors summed. TensorRT's CumSum takes no integers."""
        places = self.graph.arange(self.size(0))
        return ((places.unsqueeze(1) > places).cast(self.dtype) * self).sum(axis=1)

    def nonzero(self) -> Value:
        """The places in a vector that are set."""
        flags = self.cast("float32") if self.graph.form == "tensorrt" else self
        return flags.apply("NonZero", dtype="int64").squeeze(0)

    def scattered(self, places: Value, height: Value, width: Value) -> Value:
        """A matrix of zeros, with these values at its flat `places`."""
        zeros = self.graph.zeros(self.dtype, height * width)
        return self.graph.op("ScatterElements", zeros, places, self).reshape(height, width)

    def size(self, axis: int) -> Value:
        return self.apply("Shape", dtype="int64").take(axis)

    def take(self, indices: Any, axis: int = 0) -> Value:
        return self.graph.op("Gather", self, self.graph.value(indices), axis=axis)

    def head(self, *counts: Value | int) -> Value:
        """The first `counts[i]` entries along each leading axis `i`."""
        graph = self.graph
        starts, axes = graph.value([0] * len(counts)), graph.value(list(range(len(counts))))
        return graph.op("Slice", self, starts, graph.vector(counts), axes)

    def transpose(self, *order: int) -> Value:
        return self.apply("Transpose", perm=order)

    def flatten(self, axis: int) -> Value:
        """A matrix whose rows merge the axes before `axis`, and whose columns merge the rest."""
        if self.graph.opset < 14:
            return self.apply("Flatten", axis=axis)
        # The default exporter's optimiser breaks a graph that has two Flatten nodes on one tensor.
        graph, shape = self.graph, self.apply("Shape", dtype="int64")
        bounds = (0, axis), (axis, 64)
        parts = [graph.op("Slice", shape, graph.value([start]), graph.value([end])) for start, end in bounds]
        sizes = graph.concat([part.apply("ReduceProd") for part in parts])
        return graph.op("Reshape", self, sizes, allowzero=1)

    def unsqueeze(self, *axes: int) -> Value:
        return self._along("Unsqueeze", axes)

    def squeeze(self, *axes: int) -> Value:
        return self._along("Squeeze", axes)

    def ravel(self) -> Value:
        return self.graph.op("Reshape", self, self.graph.value([-1]))

    def expand(self, *sizes: Value | int) -> Value:
        return self.graph.op("Expand", self, self.graph.vector(sizes))

    def reshape(self, *sizes: Value | int) -> Value:
        """Reshape, where a size of 0 means 0."""
        graph = self.graph
        if graph.opset >= 14:
            return graph.op("Reshape", self, graph.vector(sizes), allowzero=1)
        # Older opsets read 0 as "keep this axis": go through a shape without zeros, and cut it down.
        nonzero = graph.vector(sizes).at_least(1)
        missing = nonzero.apply("ReduceProd", keepdims=0) - self.apply("Size", dtype="int64")
        padded = graph.concat([self.ravel(), graph.zeros(self.dtype, missing)])
        return graph.op("Reshape", padded, nonzero).head(*sizes)

    def _along(self, op_type: str, axes: Sequence[int], **attributes: Any) -> Value:
        if self.graph.opset < 13:
            return self.apply(op_type, axes=axes, **attributes)
        return self.graph.op(op_type, self, self.graph.value(list(axes)), **attributes)


@dataclass
class _Scope:
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    written: dict[bytes, list[Value]] = field(default_factory=dict)  # outputs by node, so that none repeats


class Graph:
    """The nodes that stand for one operator call. Every name it makes starts with `prefix`."""

    def __init__(self, opset: int, prefix: str, form: str) -> None:
        if opset < OLDEST_OPSET:
            raise ValueError(f"rtkernels needs ONNX opset {OLDEST_OPSET} or later, got {opset}")
        self.opset = opset
        self.form = form
        self._names = (f"{prefix}/{number}" for number in itertools.count())
        self._inputs: dict[str, Value] = {}
        self._declared: dict[str, onnx.ValueInfoProto] = {}
        self._scopes = [_Scope()]

    def input(self, name: str, dtype: str, example_shape: Sequence[int | None] = ()) -> Value:
        if dtype not in _ELEMENT_TYPES:
            raise TypeError(f"input {name!r} is {dtype}; expected one of {', '.join(_ELEMENT_TYPES)}")
        if self.form == "tensorrt" and dtype == "float64":
            raise TypeError("TensorRT has no float64; export the model in float32")
        return self._inputs.setdefault(name, Value(self, name, dtype, tuple(example_shape)))

    def finish(self, output: Value) -> onnx.GraphProto:
        graph = self._close(self._scopes[0], list(self._inputs.values()), [output])
        graph.value_info.extend(self._declared.values())
        return graph

    def op(self, op_type: str, *inputs: Value, dtype: str | None = None, **attributes: Any) -> Value:
        """A node with one output, of `dtype` or else of the first input's."""
        return self.multi_op(op_type, inputs, [dtype or inputs[0].dtype], **attributes)[0]

    def custom_op(
        self,
        domain: str,
        op_type: str,
        inputs: Sequence[Value],
        shape: Sequence[int | None],
        dtype: str | None = None,
        **attributes: Any,
    ) -> Value:
        """A node whose output no exporter can infer, so `shape` says what is known of it."""
        output = self.op(op_type, *inputs, dtype=dtype, domain=domain, **attributes)
        info = helper.make_tensor_value_info(output.name, _ELEMENT_TYPES[output.dtype], shape)
        self._declared[output.name] = info
        return output

    def multi_op(
        self, op_type: str, inputs: Sequence[Value], dtypes: Sequence[str], label: str = "", **attributes: Any
    ) -> list[Value]:
        scope = self._scopes[-1]
        node = helper.make_node(op_type, [value.name for value in inputs], [], **attributes)
        key = node.SerializeToString()
        if key not in scope.written:
            outputs = scope.written[key] = [self._fresh(dtype) for dtype in dtypes]
            node.output.extend(value.name for value in outputs)
            node.name = f"{outputs[0].name}/{label or op_type}"
            scope.nodes.append(node)
        return scope.written[key]

    def value(self, content: Any, dtype: str = "int64") -> Value:
        """`content` if it is in the graph already, else a constant that holds it."""
        if isinstance(content, Value):
            return content
        return self.op("Constant", dtype=dtype, value=numpy_helper.from_array(np.array(content, dtype)))

    def vector(self, scalars: Sequence[Value | int]) -> Value:
        if not any(isinstance(scalar, Value) for scalar in scalars):
            return self.value(list(scalars))
        return self.concat([s.unsqueeze(0) if isinstance(s, Value) else self.value([s]) for s in scalars])

    def concat(self, values: Sequence[Value], axis: int = 0) -> Value:
        return values[0] if len(values) == 1 else self.op("Concat", *values, axis=axis)

    def stack(self, values: Sequence[Value], axis: int = 0) -> Value:
        return self.concat([value.unsqueeze(axis) for value in values], axis)

    def zeros(self, dtype: str, *sizes: Value | int) -> Value:
        zero = numpy_helper.from_array(np.zeros(1, dtype))
        return self.op("ConstantOfShape", self.vector(sizes), dtype=dtype, value=zero)

    def arange(self, count: Value) -> Value:
        return self.op("Range", self.value(0, count.dtype), count, self.value(1, count.dtype))

    def zero_unless(self, failures: Value, message: str) -> Value:
        """0; but if any of `failures` is set, the runtime stops at a node named `message`.

        ONNX has no assertion. An index out of range is the nearest thing.
        """
        index = failures.cast("int64").sum()
        return self.multi_op("Gather", [self.value([0]), index], ["int64"], label=message)[0]

    def loop_stack(self, trips: Value, body: Callable[[Value], Value]) -> Value:
        """`body(0)` to `body(trips - 1)`, stacked."""
        return self._loop(trips, [], lambda trip: (None, body(trip)))

    def loop_sum(self, trips: Value, start: Value, body: Callable[[Value], Value]) -> Value:
        """`start` plus `body(0)` to `body(trips - 1)`."""
        if self.form != "tensorrt":
            return self._loop(trips, [start], lambda trip, total: (None, total + body(trip)))
        # There a trip count may not depend on float data, but a condition may. `trips` must be 1 or more.
        most = self.value(2**31 - 1)
        return self._loop(most, [start], lambda trip, total: (trip + 1 < trips, total + body(trip)))

    def loop_while(self, most: Value, start: Value, body: Callable[[Value], tuple[Value, Value]]) -> Value:
        """The last state. `body(state)` gives whether to go on, and a state of the same shape."""
        return self._loop(most, [start], lambda _, state: body(state))

    def _loop(self, trips: Value, carried: list[Value], body: Callable[..., Any]) -> Value:
        trip, going = self._fresh("int64"), self._fresh("bool")
        state = [self._fresh(value.dtype) for value in carried]
        self._scopes.append(_Scope())
        again, result = body(trip, *state)
        outputs = [again or going.apply("Identity"), result]
        inner = self._close(self._scopes.pop(), [trip, going, *state], outputs)
        for scalar in (inner.input[0], inner.input[1], inner.output[0]):
            scalar.type.tensor_type.shape.SetInParent()
        return self.op("Loop", trips, self.value(True, "bool"), *carried, dtype=outputs[1].dtype, body=inner)

    def _fresh(self, dtype: str) -> Value:
        return Value(self, next(self._names), dtype)

    def _close(self, scope: _Scope, inputs: list[Value], outputs: list[Value]) -> onnx.GraphProto:
        def describe(values: list[Value]) -> list[onnx.ValueInfoProto]:
            return [helper.make_tensor_value_info(v.name, _ELEMENT_TYPES[v.dtype], None) for v in values]

        return helper.make_graph(scope.nodes, next(self._names), describe(inputs), describe(outputs))
