"""What a release offers and stores: pin.py writes it down, and test_released.py holds today's code to it."""

import argparse
import contextlib
import importlib
import inspect
import io
import json
import pkgutil
from pathlib import Path
from unittest import mock

import torch

import rtkernels
import rtkernels.torch
from rtkernels import _api, compat, lab
from rtkernels.cli import main

FOLDER = Path(__file__).parent
LEVELS = [(7, 9), (4, 3)]
PIXELS = 75


def _parameters(function):
    """[name, kind, default], with None for a required one."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def signatures():
    names = [found.name for found in pkgutil.iter_modules(rtkernels.__path__) if found.name in dir(rtkernels)]
    packages = [rtkernels, *(importlib.import_module(f"rtkernels.{n}") for n in names if n[0] != "_")]
    found = {}
    for package in packages:
        for name in getattr(package, "__all__", ()):
            public = getattr(package, name)
            members = {"": public}
            if isinstance(public, type):  # with what it inherits from our own classes
                ours = [base for base in public.__mro__[::-1] if base.__module__.startswith("rtkernels")]
                members = {key: member for base in ours for key, member in vars(base).items()}
            found[f"{package.__name__}.{name}"] = []
            for key, member in members.items():
                if inspect.isfunction(member) and (key == "__init__" or not key.startswith("_")):
                    found[f"{package.__name__}.{name}.{key}".rstrip(".")] = _parameters(member)
    return found


def schemas():
    ours = [str(x) for x in torch._C._jit_get_all_schemas() if x.name.startswith("rtkernels::")]
    return sorted(x for x in ours if not x.startswith("rtkernels::lab_"))  # those belong to one process


def _parser(*words):
    """The parser that `rtkernels WORDS` builds."""
    stop = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
    with stop as parse, contextlib.suppress(SystemExit):
        main(words)
    parser = parse.call_args.args[0]
    for word in words:
        parser = _commands(parser)[word]
    return parser


def _commands(parser):
    return next((a.choices for a in parser._actions if isinstance(a, argparse._SubParsersAction)), {})


def flags(*words):
    """Every command's arguments, under names such as "bench --json" and, for a positional one, "demo #0"."""
    parser, found = _parser(*words), {}
    positional = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        for name in action.option_strings or [f"#{positional.index(action)}"]:
            found[" ".join([*words, name])] = {
                "nargs": action.nargs,
                "default": None if action.default is None else str(action.default),
                "const": action.const,
                "choices": action.choices and list(action.choices),
                "required": action.required and action.nargs not in ("*", argparse.REMAINDER),
            }
    for command in _commands(parser):
        found |= flags(*words, command)
    return found


def benchmark(*rows):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["bench", *rows, "--device", "cpu", "--seconds", "0", "--json"]) == 0
    return json.loads(printed.getvalue())


def value():
    return torch.randn(2, PIXELS, 2, 4)


def attention(n):
    return value(), torch.rand(2, n, 2, 2, 2, 2) * 1.5 - 0.25, torch.randn(2, n, 2, 2, 2)


def boxes(n):
    return torch.rand(n, 5) * torch.tensor([8, 8, 6, 6, 6]) + torch.tensor([1, 1, 2, 2, -3])


def pooling(n):
    return torch.randn(2, 2, 11, 13), torch.cat([torch.arange(n)[:, None] % 2, boxes(n)], 1)


def convolution(n):
    shapes = (n, 4, 5, 6), (n, 12, 3, 7), (6, 2, 3, 2), (6,), (n, 6, 3, 7)
    return tuple(map(torch.randn, shapes))


def _point_set_measures(sets, polygons):
    """These operators are private, but a program exported under `compat.install` names them."""
    found = (
        _api._convex_iou(sets, polygons),
        _api._convex_giou(sets, polygons),
        _api._min_area_polygons(sets),
        _api._points_in_polygons(sets[:, :2], polygons),
    )
    return torch.cat(found, 1)


def point_sets(n):
    return torch.rand(n, 18), torch.tensor([0, 0, 1, 0, 1, 1, 0, 1]) * 0.6 + torch.rand(n, 8) * 0.2


# name: (a call on tensors, its inputs for n queries or boxes). Exported programs hold these calls, so an
# entry is never changed. A new operator adds one.
CALLS = {
    "attention": (lambda v, *rest: rtkernels.ms_deform_attn(v, LEVELS, *rest), attention),
    "uneven_discrete_attention": (
        lambda v, *rest: rtkernels.ms_deform_attn(v, *rest, points_per_level=[3, 1], method="discrete"),
        lambda n: (value(), torch.tensor(LEVELS), torch.rand(2, n, 2, 4, 2), torch.randn(2, n, 2, 4)),
    ),
    "fused_attention": (
        lambda v, *rest: rtkernels.ms_deform_attn_fused(v, LEVELS, *rest),
        lambda n: (value(), torch.rand(2, n, 2, 4), torch.randn(2, n, 2, 2, 2, 2), torch.randn(2, n, 2, 4)),
    ),
    "roi_align": (lambda x, rois: rtkernels.roi_align_rotated(x, rois, (3, 2), 0.5, 2, False, True), pooling),
    "pyramid": (
        lambda coarse, fine, rois: rtkernels.multi_level_roi_align_rotated(
            [fine, coarse], rois, 2, [1, 0.5], finest_scale=2.5, box_grad=True
        ),
        lambda n: (torch.randn(2, 2, 6, 7), *pooling(n)),
    ),
    "deform_conv": (
        lambda x, offset, weight, bias, mask: rtkernels.deform_conv2d(
            x, offset, weight, bias, (2, 1), 1, 1, mask
        ),
        convolution,
    ),
    "sample": (
        lambda v, points, weights, origin, batch: rtkernels.sample(
            v, points, weights, origin=origin, batch=batch, method="cubic", border=("wrap", "zeros")
        ),
        lambda n: (
            *map(torch.randn, [(2, 5, 6, 2, 4), (n, 3, 2, 2, 2), (2, 2), (3, 1, 1, 2)]),
            torch.arange(n) % 2,
        ),
    ),
    "sample_at_fixed_points": (
        lambda v, points: rtkernels.sample(v, points.detach()),
        lambda n: (torch.randn(2, 5, 6, 2, 4), torch.rand(2, n, 2, 3, 2) * 5),
    ),
    "splat": (
        lambda rows, points, weights: rtkernels.splat(rows, points, (5, 6), weights, border="wrap"),
        lambda n: (torch.randn(2, n, 2, 4), torch.rand(2, n, 2, 3, 2) * 5, torch.randn(2, n, 2, 3)),
    ),
    "correlate": (
        lambda query, v, points: rtkernels.correlate(query, v, points, method="cubic"),
        lambda n: (torch.randn(2, n, 2, 4), torch.randn(2, 5, 6, 2, 4), torch.rand(2, n, 2, 3, 2) * 5),
    ),
    "iou": (lambda a, b: rtkernels.box_iou_rotated(a, b), lambda n: (boxes(n), boxes(3))),
    "aligned_iof": (
        lambda a, b: rtkernels.box_iou_rotated(a, b, "iof", True, False),
        lambda n: (boxes(n), boxes(n)),
    ),
    "quadri_iof": (
        lambda a, b: rtkernels.box_iou_quadri(a, b, "iof", True),
        lambda n: (torch.rand(n, 8), torch.rand(n, 8)),
    ),
    "quadri_nms": (
        lambda dets, scores, labels: rtkernels.nms_quadri(dets, scores, 0.1, labels)[0],
        lambda n: (torch.rand(3 * n, 8), torch.rand(3 * n), torch.arange(3 * n) % 2),
    ),
    "point_sets": (_point_set_measures, point_sets),
    "nms": (
        lambda dets, scores, labels: rtkernels.nms_rotated(dets, scores, 0.1, labels)[0],
        lambda n: (boxes(3 * n), torch.rand(3 * n), torch.arange(3 * n) % 2),
    ),
}


def inputs_of_calls(n):
    return {name: make(n) for name, (_, make) in CALLS.items()}


def results(inputs):
    return {name: CALLS[name][0](*tensors) for name, tensors in inputs.items()}


def gradients(inputs):
    """Of each result's sum of squares. NMS only selects, and has no backward operator."""
    found = {}
    for name in sorted(inputs.keys() - {"nms", "quadri_nms"}):
        tensors = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs[name]]
        if (result := CALLS[name][0](*tensors)).requires_grad:
            leaves = [x for x in tensors if x.requires_grad]
            found[name] = torch.autograd.grad(result.square().sum(), leaves, materialize_grads=True)
    return found


def modules():
    """Each with its inputs. Only ever appended to."""
    features, rois = pooling(6)
    queries = {"query": torch.randn(1, 3, 8), "value": torch.randn(1, PIXELS, 8)}
    return [
        (
            rtkernels.MultiScaleDeformableAttention(8, 2, 2, 2, batch_first=True).eval(),
            {**queries, "reference_points": torch.rand(1, 3, 2, 2), "spatial_shapes": LEVELS},
        ),
        (rtkernels.RoIAlignRotated((3, 2), 0.5, 2, clockwise=True), {"input": features, "rois": rois}),
        (
            rtkernels.MultiLevelRoIAlignRotated(2, [1, 0.5], 2, finest_scale=2),
            {"features": [features, torch.randn(2, 2, 6, 7)], "rois": rois},
        ),
        (
            rtkernels.DeformConv2d(4, 6, (3, 2), (2, 1), 1, groups=2),
            dict(zip(["input", "offset"], convolution(2), strict=False)),
        ),
        (compat.DCN(4, 6, 3, 1, 1), {"input": torch.randn(2, 4, 5, 6)}),
    ]


def learnt_filter():
    return lab.Sampler(lambda d, s: 1 / (1 + (d / s) ** 2), 2, ("reflect", "wrap"), normalize=True)


def filtering(n):
    """Values, points and a width for each group."""
    return torch.randn(2, 5, 6, 2, 4), torch.randn(2, n, 2, 3, 2) * 4, torch.rand(2) + 0.5


def shape_of(x):
    """A user's rule. Stored functions name it, so it keeps its name and this file."""
    return x.shape


def size_of(x):
    """As `shape_of`."""
    return x.size


def slope(x, grad_y):
    """A user's backward function for CUBE. Stored functions name it."""
    return 9 * x * x * grad_y


CUBE = """
__global__ void cube(const scalar_t* x, scalar_t* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = N * x[i] * x[i] * x[i];
}
__global__ void slope(const scalar_t* x, const scalar_t* grad_y, scalar_t* grad_x, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) grad_x[i] = 3 * N * x[i] * x[i] * grad_y[i];
}
"""


def centres_apart(bboxes1, bboxes2, iof, clockwise, out):
    """A user's CPU function. The stored variants name it, so it keeps its name and this file."""
    out[...] = bboxes1[:, :1] - bboxes2[:, 0]
