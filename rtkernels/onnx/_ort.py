"""Custom operators for ONNX Runtime, built with ctypes on its C API.

The API is a table of functions that only ever grows at its end, so the positions below hold for every
release from `_API_VERSION` on. No exception may leave a callback: each becomes an OrtStatus.
"""

import ctypes
import functools
import json
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

from rtkernels.onnx._elf import library_exporting
from rtkernels.onnx._node import CustomNode
from rtkernels.ops import registry
from rtkernels.runtime.arrays import CPU, Array, Shape, dense_strides

_API_VERSION = 16  # the first whose kernels can report an error
_ORT_FAIL = 1
_MAX_RANK = c_size_t(16)  # axes past it go unread; no node takes half as many
_Sizes = c_int64 * _MAX_RANK.value
_strides = functools.lru_cache(maxsize=256)(dense_strides)
_attributes = functools.lru_cache(maxsize=256)(json.loads)
_USE_CONVERT = "turn the model into standard ONNX with `rtkernels convert IN.onnx OUT.onnx`"
_ELEMENT_TYPES = {"float32": 1, "int32": 6, "int64": 7, "float16": 10, "float64": 11}

_P = c_void_p
_FUNCTIONS: dict[str, tuple[Any, ...]] = {  # position in OrtApi, result, arguments
    "CreateStatus": (0, _P, c_int, c_char_p),
    "GetErrorMessage": (2, c_char_p, _P),
    "CreateCustomOpDomain": (26, _P, c_char_p, _P),
    "CustomOpDomain_Add": (27, _P, _P, _P),
    "AddCustomOpDomain": (28, _P, _P, _P),
    "GetTensorMutableData": (51, _P, _P, _P),
    "GetDimensionsCount": (61, _P, _P, _P),
    "GetDimensions": (62, _P, _P, _P, c_size_t),
    "GetTensorTypeAndShape": (65, _P, _P, _P),
    "KernelInfoGetAttribute_float": (85, _P, _P, c_char_p, _P),
    "KernelInfoGetAttribute_int64": (86, _P, _P, c_char_p, _P),
    "KernelContext_GetInputCount": (88, _P, _P, _P),
    "KernelContext_GetInput": (90, _P, _P, c_size_t, _P),
    "KernelContext_GetOutput": (91, _P, _P, c_size_t, _P, c_size_t, _P),
    "ReleaseStatus": (93, None, _P),
    "ReleaseTensorTypeAndShapeInfo": (99, None, _P),
    "KernelInfoGetAttributeArray_int64": (163, _P, _P, c_char_p, _P, _P),
}
_FOR_INPUTS = (
    "KernelContext_GetInput",
    "GetTensorMutableData",
    "GetTensorTypeAndShape",
    "GetDimensionsCount",
    "GetDimensions",
    "ReleaseTensorTypeAndShapeInfo",
)


class _OrtCustomOp(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32),
        ("CreateKernel", _P),
        ("GetName", CFUNCTYPE(_P, _P)),
        ("GetExecutionProviderType", CFUNCTYPE(_P, _P)),
        ("GetInputType", CFUNCTYPE(c_int, _P, c_size_t)),
        ("GetInputTypeCount", CFUNCTYPE(c_size_t, _P)),
        ("GetOutputType", CFUNCTYPE(c_int, _P, c_size_t)),
        ("GetOutputTypeCount", CFUNCTYPE(c_size_t, _P)),
        ("KernelCompute", _P),
        ("KernelDestroy", _P),
        ("GetInputCharacteristic", CFUNCTYPE(c_int, _P, c_size_t)),
        ("GetOutputCharacteristic", CFUNCTYPE(c_int, _P, c_size_t)),
        ("GetInputMemoryType", CFUNCTYPE(c_int, _P, c_size_t)),
        ("GetVariadicInputMinArity", CFUNCTYPE(c_int, _P)),
        ("GetVariadicInputHomogeneity", CFUNCTYPE(c_int, _P)),
        ("GetVariadicOutputMinArity", CFUNCTYPE(c_int, _P)),
        ("GetVariadicOutputHomogeneity", CFUNCTYPE(c_int, _P)),
        ("CreateKernelV2", CFUNCTYPE(_P, _P, _P, _P, POINTER(_P))),
        ("KernelComputeV2", CFUNCTYPE(_P, _P, _P)),
    )


def _immortal(thing: Any) -> Any:
    """ONNX Runtime holds bare pointers, and may use them while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


class _Api:
    def __init__(self, table: int) -> None:
        entries = ctypes.cast(table, POINTER(_P))
        # PYFUNCTYPE keeps the GIL: these calls are too short to be worth losing it to another thread.
        self._functions = {
            name: ctypes.PYFUNCTYPE(*types)(entries[position])
            for name, (position, *types) in _FUNCTIONS.items()
        }
        self._for_inputs = [ctypes.PYFUNCTYPE(_P)(entries[_FUNCTIONS[name][0]]) for name in _FOR_INPUTS]

    def call(self, name: str, *arguments: Any) -> None:
        self._check(self._functions[name](*arguments))

    def _check(self, status: int | None) -> None:
        if status:
            message = self._functions["GetErrorMessage"](status).decode(errors="replace")
            self._functions["ReleaseStatus"](status)
            raise RuntimeError(message)

    def get(self, name: str, *arguments: Any, kind: Any = _P) -> Any:
        """Call a function that answers through its last argument."""
        result = kind()
        self.call(name, *arguments, byref(result))
        return result.value

    def reporting(self, subject: str, function: Callable[..., None]) -> Callable[..., int | None]:
        """`function`, returning an OrtStatus where it raised."""

        def callback(*arguments: Any) -> int | None:
            try:
                function(*arguments)
            except BaseException as error:
                message = f"{subject}: {type(error).__name__}: {error}"
                return self._functions["CreateStatus"](_ORT_FAIL, message.encode(errors="replace"))
            return None

        return callback

    def attribute(self, info: int, name: str, kind: type) -> Any:
        suffix, c_type = ("float", c_float) if kind is float else ("int64", c_int64)
        try:
            if kind is list:
                items, count = _Sizes(), c_size_t(_MAX_RANK.value)
                self.call("KernelInfoGetAttributeArray_int64", info, name.encode(), items, byref(count))
                return items[: count.value]
            return self.get(f"KernelInfoGetAttribute_{suffix}", info, name.encode(), kind=c_type)
        except RuntimeError:
            raise ValueError(f"the node has no {kind.__name__} attribute {name!r}") from None

    def has_input(self, context: int, index: int) -> bool:
        count = self.get("KernelContext_GetInputCount", context, kind=c_size_t)
        return index < count and bool(self.get("KernelContext_GetInput", context, index))

    def inputs(self, context: int, dtypes: Sequence[str]) -> list[Array]:
        """Passes ready-made C values: going through `get` would add a fifth to a small node's time."""
        get_input, get_data, get_info, get_rank, get_sizes, release_info = self._for_inputs
        tensor, data, info, index, rank, sizes = _P(), _P(), _P(), c_size_t(), c_size_t(), _Sizes()
        to_tensor, to_data, to_info, to_rank = byref(tensor), byref(data), byref(info), byref(rank)
        pointer, arrays = _P(context), []
        for dtype in dtypes:
            status = (
                get_input(pointer, index, to_tensor) or get_data(tensor, to_data) or get_info(tensor, to_info)
            )
            if not status:
                status = get_rank(info, to_rank) or get_sizes(info, sizes, _MAX_RANK)
                release_info(info)
            if status:
                self._check(status)
            shape = tuple(sizes[: rank.value])
            arrays.append(Array(data.value or 0, shape, _strides(shape), dtype, CPU, None, True))
            index.value += 1
        return arrays

    def output(self, context: int, shape: Shape, dtype: str) -> Array:
        tensor = self.get("KernelContext_GetOutput", context, 0, (c_int64 * len(shape))(*shape), len(shape))
        return Array(self.get("GetTensorMutableData", tensor) or 0, shape, _strides(shape), dtype)


def _custom_op(api: _Api, node: CustomNode, signature: tuple[str, ...]) -> _OrtCustomOp:
    *input_dtypes, output_dtype = signature
    name = ctypes.create_string_buffer(node.op_type.encode())
    # A kernel is its attributes as JSON in memory from malloc, so that ending a session needs no Python.
    optional = len(input_dtypes) - 1 if node.last_is_optional else None
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.malloc.argtypes = _P, [c_size_t]

    def create(_op: int, _api: int, info: int, kernel: Any) -> None:
        text = json.dumps({name: api.attribute(info, name, kind) for name, kind in node.attributes.items()})
        kernel[0] = libc.malloc(len(text) + 1)
        ctypes.memmove(kernel[0], text.encode() + b"\0", len(text) + 1)

    def compute(kernel: int, context: int) -> None:
        dtypes = input_dtypes if optional is None or api.has_input(context, optional) else input_dtypes[:-1]
        node.run(
            lambda shape: api.output(context, shape, output_dtype),
            *api.inputs(context, dtypes),
            **_attributes(ctypes.string_at(kernel)),
        )

    callbacks: dict[str, Callable[..., Any]] = {
        "GetName": lambda _: ctypes.addressof(name),
        "GetInputType": lambda _, index: _ELEMENT_TYPES[input_dtypes[index]],
        "GetInputTypeCount": lambda _: len(input_dtypes),
        "GetInputCharacteristic": lambda _, index: int(index == optional),
        "GetOutputType": lambda *_: _ELEMENT_TYPES[output_dtype],
        "GetOutputTypeCount": lambda _: 1,
        "CreateKernelV2": api.reporting(node.op_type, create),
        "KernelComputeV2": api.reporting(node.op_type, compute),
    }
    op = _OrtCustomOp(version=_API_VERSION, KernelDestroy=ctypes.cast(libc.free, _P))
    for field, kind, *_ in _OrtCustomOp._fields_:
        if issubclass(kind, ctypes._CFuncPtr):  # type: ignore[attr-defined]
            # To the other questions the answer is 0: on the CPU, required, in default memory.
            setattr(op, field, kind(callbacks.get(field, lambda *_: 0)))  # type: ignore[arg-type]
    return _immortal(op)


_domains: dict[int, list[int]] = {}  # by API table, as a process can hold several copies of the runtime


def _add_domains(api: _Api, table: int, options: int) -> None:
    if table not in _domains:
        names = {name for node in registry.defined_in("onnx", CustomNode) for name in node.domains}
        made = {name: api.get("CreateCustomOpDomain", name.encode()) for name in sorted(names)}
        for node in registry.defined_in("onnx", CustomNode):
            for signature in node.signatures:
                op = _custom_op(api, node, signature)
                for name in node.domains:
                    api.call("CustomOpDomain_Add", made[name], byref(op))
        _domains[table] = list(made.values())
    for domain in _domains[table]:
        api.call("AddCustomOpDomain", options, domain)


@CFUNCTYPE(_P, _P, POINTER(CFUNCTYPE(_P, c_uint32)))
def _register_custom_ops(options: int, api_base: Any) -> int | None:
    get_api = api_base[0]
    table = get_api(_API_VERSION)
    if not table:
        return _Api(get_api(1)).reporting("rtkernels", _refuse_old_runtime)()
    api = _Api(table)
    return api.reporting("rtkernels", _add_domains)(api, table, options)


def _refuse_old_runtime() -> None:
    raise RuntimeError(f"native nodes need onnxruntime 1.{_API_VERSION} or later; upgrade, or {_USE_CONVERT}")


@functools.cache
def library_path() -> str:
    address = ctypes.cast(_immortal(_register_custom_ops), _P).value or 0
    try:
        return library_exporting("RegisterCustomOps", address)
    except OSError as error:
        raise RuntimeError(
            f"rtkernels can't offer ONNX Runtime its library here: {error}. Instead, {_USE_CONVERT}."
        ) from error
