"""Pins the current version: run `python tests/released/pin.py`, and commit the files that it adds.

A file that exists is never rewritten.
"""

import inspect
import io
import json
import os
import pickle
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import release_cases as cases
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import rtkernels
from rtkernels import compat, lab
from rtkernels.cpp_extension import installed
from rtkernels.cpp_extension.recipe import Recipe
from rtkernels.ops import tuning_file
from rtkernels.ops.declaration import operator_names


def _one_per_line(entries):
    return "{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items()) + "\n}"


def _saved(save, content):
    save(content, file := io.BytesIO())
    return file.getvalue()


def interface():
    schemas = json.dumps(cases.schemas(), indent=0)
    return f'{{"schemas": {schemas},\n"signatures": {_one_per_line(cases.signatures())}}}\n'.encode()


def flags():
    return f"{_one_per_line(cases.flags())}\n".encode()


def benchmark():
    return f"{json.dumps(cases.benchmark('rf-detr forward+backward'), indent=1)}\n".encode()


@torch.no_grad()
def modules():
    stored = []
    with rtkernels.backend("reference"):
        for module, inputs in cases.modules():
            for parameter in module.parameters():
                parameter.normal_(std=0.5)
            stored.append((module, module.state_dict(), inputs, module(**inputs)))
    public = {found for name in rtkernels.__all__ if isinstance(found := getattr(rtkernels, name), type)}
    missing = {kind for kind in public if issubclass(kind, torch.nn.Module)} - {type(x[0]) for x in stored}
    assert not missing, f"add {missing} to release_cases.modules"
    return _saved(torch.save, stored)


class _Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


def _exported(function, inputs, dynamic_shapes=None):
    program = torch.export.export(_Module(function), (inputs,), dynamic_shapes=dynamic_shapes)
    for node in program.graph.nodes:
        for key in ("stack_trace", "from_node", "nn_module_stack", "torch_fn"):  # local paths, and bulk
            node.meta.pop(key, None)
    return program


def _programs():
    inputs, sizes = cases.inputs_of_calls(5), torch.export.AdditionalInputs()
    sizes.add((inputs,))
    sizes.add((cases.inputs_of_calls(6),))
    traced = make_fx(cases.gradients, tracing_mode="fake")(inputs)
    programs = _exported(cases.results, inputs, sizes), _exported(traced, inputs)
    used = {str(node.target).split(".")[1] for p in programs for node in p.graph.nodes if _is_ours(node)}
    missing = {torch._C.parse_schema(schema).name.split("::")[1] for schema in cases.schemas()} - used
    assert not missing, f"add calls of {missing} to release_cases.CALLS"
    return programs


def _is_ours(node):
    return getattr(node.target, "namespace", None) == "rtkernels"


def forward_program():
    return _saved(torch.export.save, _programs()[0])


def backward_program():
    return _saved(torch.export.save, _programs()[1])


def sampler_program():
    sampler = cases.learnt_filter()
    program = _exported(lambda x: sampler.sample(*x[:2], parameters=x[2:]), cases.filtering(3))
    return _saved(torch.export.save, program)


def tuning():
    """The speed-up is a placeholder: nothing is timed."""
    key = "emulator", "roi_align_rotated", "float32, 8 channels, 1 level, NHWC"
    entry = tuning_file.Entry(*key, tuning_file.digests(["roi_forward.cu"]), {"roi_forward_threads": 64}, 1.0)
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.dict(os.environ, RTKERNELS_TUNING=str(path := Path(folder, "tuning.json"))):
            tuning_file.save(entry.card, [entry], operator_names())
        return path.read_bytes()


def _pickled_call(holder, method, arguments, keywords=None, expected=None):
    if expected is None:
        expected = getattr(holder, method)(*arguments, **keywords or {})
    return pickle.dumps(holder), method, arguments, keywords or {}, expected


def lab_objects():
    """Built-in CUDA source and macros are no stable interface, so no variant here changes them."""
    sampler = lab.Sampler(lambda d: (1 - d / 2) ** 2, 2, ("wrap", "clamp"), name="parabola")
    launch = lab.Variant(rtkernels.roi_align_rotated, launch={"roi_forward_threads": 64}, name="small blocks")
    function = lab.Variant("box_iou_rotated", forward=cases.centres_apart)
    value, *others = cases.attention(3)
    *reads, widths = cases.filtering(3)
    kernel = lab.Kernel("__global__ void scale(const float* x, float* y) { *y = *x * N; }", macros={"N": 3})
    stored = {
        "sampler, parameters": _pickled_call(
            cases.learnt_filter(), "sample", reads, {"parameters": [widths]}
        ),
        "kernel": _pickled_call(kernel.function(y=cases.shape_of, threads=1), "__call__", (torch.randn(1),)),
        "sampler, attention": _pickled_call(sampler, "ms_deform_attn", (value, cases.LEVELS, *others)),
        "sampler, RoIAlign": _pickled_call(sampler, "roi_align_rotated", (*cases.pooling(3), 2)),
        "variant, launch": _pickled_call(launch, "__call__", (*cases.pooling(3), 2)),
        "variant, function": _pickled_call(function, "__call__", (cases.boxes(3), cases.boxes(4))),
    }
    return _saved(torch.save, stored)


@torch.no_grad()
def patched_layers():
    """One layer for each place where transformers keeps its sampling code, and its result when unpatched."""
    import transformers
    from transformers.models.d_fine import modeling_d_fine as d_fine
    from transformers.models.mask2former import modeling_mask2former as mask2former
    from transformers.models.rt_detr import modeling_rt_detr as rt_detr
    from transformers.models.rt_detr_v2 import modeling_rt_detr_v2 as rt_detr_v2

    sizes = {"d_model": 8, "decoder_attention_heads": 2, "num_feature_levels": 2, "decoder_n_points": 2}
    layers = {
        "module": rt_detr.RTDetrMultiscaleDeformableAttention(transformers.RTDetrConfig(**sizes), 2, 2),
        "global": mask2former.Mask2FormerPixelDecoderEncoderMultiscaleDeformableAttention(8, 2, 2, 2),
        "global v2": rt_detr_v2.RTDetrV2MultiscaleDeformableAttention(
            transformers.RTDetrV2Config(**sizes, decoder_n_levels=2)
        ),
        "attribute": d_fine.DFineMultiscaleDeformableAttention(transformers.DFineConfig(**sizes)),
    }
    inputs = {
        "hidden_states": torch.randn(1, 3, 8),
        "encoder_hidden_states": torch.randn(1, cases.PIXELS, 8),
        "reference_points": torch.rand(1, 3, 1, 4),
        "spatial_shapes": torch.tensor(cases.LEVELS),
        "spatial_shapes_list": cases.LEVELS,
    }
    stored = {}
    for form, layer in layers.items():
        keywords = {
            name: x for name, x in inputs.items() if name in inspect.signature(layer.forward).parameters
        }
        expected = layer(**keywords)[0]
        assert compat.patch(layer)
        stored[form] = _pickled_call(layer, "__call__", (), keywords, expected)
    return _saved(torch.save, stored)


@torch.no_grad()
def wrapped_layers():
    """The same for ultralytics and rfdetr."""
    from rfdetr.models.ops.modules import MSDeformAttn as Rfdetr
    from ultralytics.nn.modules import MSDeformAttn as Ultralytics

    inputs = torch.randn(1, 3, 8), torch.rand(1, 3, 1, 4), torch.randn(1, cases.PIXELS, 8)
    stored = {}
    for form, layer, shapes in (
        ("ultralytics", Ultralytics(8, 2, 2, 2), [cases.LEVELS]),
        ("rfdetr", Rfdetr(8, 2, 2, 2), [torch.tensor(cases.LEVELS), torch.tensor([0, 63])]),
    ):
        for parameter in layer.parameters():
            parameter.normal_(std=0.5)
        expected = layer(*inputs, *shapes)
        assert compat.patch(layer)
        stored[form] = _pickled_call(layer, "__call__", (*inputs, *shapes), {}, expected)
    return _saved(torch.save, stored)


def kernels():
    """The test knows what each computes."""
    macros = {"N": 3}
    cube, slope = (lab.Kernel(cases.CUBE, name, macros=macros) for name in ("cube", "slope"))
    rules = {"y": cases.shape_of, "n": cases.size_of, "threads": 32}
    stored = {
        "kernel": cube,
        "no backward": cube.function(**rules, blocks=2, shared_bytes=16),
        "kernel as backward": cube.function(**rules, backward=slope),
        "function as backward": cube.function(
            **rules, backward=slope.function(grad_x=cases.shape_of, n=cases.size_of)
        ),
        "Python as backward": cube.function(**rules, backward=cases.slope),
    }
    return _saved(torch.save, {name: pickle.dumps(x) for name, x in stored.items()})


def held():
    """What else of ours a model may hold in an attribute."""
    layer = compat.DCNv2(4, 6, (3, 2), (2, 1), 1, 1, 1)
    image, offset, *_, mask = cases.convolution(2)
    with rtkernels.backend("reference"), torch.no_grad():
        stored = {"DCNv2": _pickled_call(layer, "__call__", (image, offset, mask))}
    functions = {name: getattr(rtkernels, name) for name in rtkernels.__all__ if name.islower()}
    stored["functions"] = pickle.dumps(functions)
    stored["dcn_v2_conv"] = pickle.dumps(compat.dcn_v2_conv)
    text = lab.source("attention_forward.cu")
    stored["source"] = pickle.dumps(text.edit(text, "// edited"))
    return _saved(torch.save, stored)


def installed_project():
    """One extension as `rtkernels install` leaves it, and another as `-e` does from "/checkout"."""
    checkout = cases.FOLDER.parent / "cpp_extension/project"
    flags = ["""'-DGREETING="pinned"'"""], ["-DOFFSET=1", "-include", "factor.h"], ["csrc/include"]
    copied, editable = (
        installed.anchored(Recipe(name, ["csrc/bind.cpp", "csrc/scale.cu"], *flags), checkout)
        for name in ("pinned_copy._C", "pinned_editable._C")
    )
    files = installed.copied_files(copied) | installed.editable_files("pinned", [editable], checkout)
    with zipfile.ZipFile(stored := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content.replace(checkout.as_posix().encode(), b"/checkout"))
    return stored.getvalue()


PARTS = {
    "json": interface,
    "pt": modules,
    "flags.json": flags,
    "bench.json": benchmark,
    "forward.pt2": forward_program,
    "backward.pt2": backward_program,
    "sampler.pt2": sampler_program,
    "tuning.json": tuning,
    "lab.pt": lab_objects,
    "patched.pt": patched_layers,
    "wrapped.pt": wrapped_layers,
    "kernels.pt": kernels,
    "held.pt": held,
    "installed.zip": installed_project,
}

if __name__ == "__main__":
    for suffix, make in PARTS.items():
        if not (path := cases.FOLDER / f"{rtkernels.__version__}.{suffix}").exists():
            torch.manual_seed(0)
            path.write_bytes(make())
            print(f"Wrote {path.name}")
