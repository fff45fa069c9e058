"""Reading and writing ONNX files, with their external weights left on disk."""

import contextlib
import filecmp
import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import onnx
from google.protobuf.message import DecodeError, Message

from rtkernels.runtime.files import draft_in, publish

_ALIGNMENT = 4096  # a runtime can map weights that start on a page
_COPY_BLOCK = 1 << 24


def read_model(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError as error:
        raise ValueError(f"it is damaged, or not an ONNX model ({error})") from error
    if not (model.ir_version and model.graph.output and model.opset_import):
        raise ValueError("it is damaged, or not an ONNX model (it lacks a version, outputs or opsets)")
    for message in _messages(model):
        _check_text(message)
        if isinstance(message, onnx.TensorProto) and (length := len(message.raw_data)):
            _check_length(message, length)
    return model


def write_model(model: onnx.ModelProto, source: Path, path: Path) -> None:
    """Write `model`, and copy its external weights from beside `source` into one file beside it.

    The last step is one rename, and no other file is replaced, so `path` is always a whole model.
    """
    external = [tensor for tensor in tensors_in(model) if tensor.data_location == onnx.TensorProto.EXTERNAL]
    real = Path(os.path.realpath(path))
    with contextlib.ExitStack() as stack:
        drafts = {}
        if external:
            copies = [stack.enter_context(draft_in(folder)) for folder in _folders(path)]
            for copy in copies:
                spans = [_copy_weights(tensor, source, path, copy) for tensor in external]
                copy.flush()
            places = _weights_paths(path, copies[0].name)
            drafts = {place: copy for place, copy in zip(places, copies, strict=True) if not place.exists()}
            for tensor, (offset, length) in zip(external, spans, strict=True):
                del tensor.external_data[:]
                for key, value in {"location": places[0].name, "offset": offset, "length": length}.items():
                    tensor.external_data.add(key=key, value=str(value))
        drafts[real] = stack.enter_context(draft_in(real.parent))
        drafts[real].write(model.SerializeToString())
        publish(drafts, like=real)


def _folders(model: Path) -> list[Path]:
    """Where its weights are looked for. For a link, that depends on the name by which it is opened."""
    return list(dict.fromkeys([model.parent.resolve(), Path(os.path.realpath(model)).parent]))


def _messages(message: Any) -> Iterator[Any]:
    yield message
    for field, content in message.ListFields():
        if field.message_type is not None:
            for child in [content] if isinstance(content, Message) else content:
                yield from _messages(child)


def tensors_in(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    """Every tensor, wherever it is: initializers, attributes, subgraphs, functions."""
    return [message for message in _messages(model) if isinstance(message, onnx.TensorProto)]


def _check_text(message: Any) -> None:
    for field, content in message.ListFields():
        if field.type == field.TYPE_STRING and field.name != "doc_string":
            for text in [content] if isinstance(content, str | bytes) else content:
                if isinstance(text, bytes):  # how protobuf hands out what is not UTF-8
                    raise ValueError(f"it is damaged: the {field.name} {text!r} is not text")


def _check_length(tensor: onnx.TensorProto, length: int) -> None:
    """Of tensors whose elements are whole bytes; the packed types come later in ONNX's list."""
    if 0 < tensor.data_type <= onnx.TensorProto.COMPLEX128:
        needed = math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        if length != needed:
            raise ValueError(f"it is damaged: tensor {tensor.name!r} has {length} bytes; expected {needed}")


def _copy_weights(tensor: onnx.TensorProto, source: Path, output: Path, target: BinaryIO) -> tuple[int, int]:
    """Append the tensor's bytes to `target`; returns their offset and length there."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = Path(entries.get("location", ""))
    subject = f"the weights file {str(location)!r} of tensor {tensor.name!r}"
    if location.is_absolute() or ".." in location.parts:
        raise ValueError(f"{subject} is outside the model's folder")
    path = next((folder / location for folder in _folders(source) if (folder / location).is_file()), None)
    if path is None:
        raise ValueError(f"{subject} is missing")
    if output.exists() and output.samefile(path):
        raise ValueError(f"writing {output} would destroy {subject}; choose another name")
    size = path.stat().st_size
    start = int(entries.get("offset", 0))
    length = int(entries.get("length", size - start))
    if min(start, length) < 0 or start + length > size:
        raise ValueError(f"{subject} is cut short: it has {size} bytes, too few for {length} from {start} on")
    _check_length(tensor, length)
    if length >= _ALIGNMENT:
        target.write(bytes(-target.tell() % _ALIGNMENT))
    offset = target.tell()
    with path.open("rb") as file:
        file.seek(start)
        for done in range(0, length, _COPY_BLOCK):
            target.write(file.read(min(_COPY_BLOCK, length - done)))
    return offset, length


def _weights_paths(model: Path, content: str) -> list[Path]:
    """Under a name that is free or holds these very bytes: another model may depend on any other file."""
    for number in itertools.count():
        name = f"{model.name}.{number}.data" if number else f"{model.name}.data"
        paths = [folder / name for folder in _folders(model)]
        taken = filter(os.path.lexists, paths)
        if all(path.is_file() and filecmp.cmp(path, content, shallow=False) for path in taken):
            break
    return paths
