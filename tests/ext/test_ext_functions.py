"""`rtkernels.ext`: mmcv's conventions over NumPy, torch, JAX and a framework that has nothing but DLPack."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import rtkernels
from rtkernels import ext

POOLING = {
    "pooled_height": 2,
    "pooled_width": 3,
    "spatial_scale": 0.5,
    "sampling_ratio": 2,
    "aligned": True,
    "clockwise": True,
}


class Foreign:
    """An array of a framework that rtkernels has never heard of."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class OldForeign(Foreign):
    """One from before DLPack 1.0."""

    def __dlpack__(self, stream=None):
        return self._array.__dlpack__(stream=stream)


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).random(shape, np.float32)


def attention_inputs():
    levels = np.array([[4, 5], [2, 3]]), np.array([0, 20])
    return [random(2, 26, 3, 8), *levels, random(2, 7, 3, 2, 4, 2) * 1.4 - 0.2, random(2, 7, 3, 2, 4)]


def roi_inputs():
    return random(2, 5, 13, 17), random(9, 6) * np.float32([2, 34, 26, 20, 20, 6])


def oracle(function, *arrays):
    """The result in float64, the gradient fed back, and the arrays' gradients."""
    leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    with rtkernels.backend("reference"):
        result = function(*leaves)
    gradient = random(*result.shape, seed=1)
    result.backward(torch.tensor(gradient, dtype=torch.float64))
    return result.detach().numpy(), gradient, [None if x.grad is None else x.grad.numpy() for x in leaves]


@pytest.fixture(scope="module")
def attention_truth():
    value, shapes, _, *samples = attention_inputs()
    return oracle(lambda v, *rest: rtkernels.ms_deform_attn(v, shapes.tolist(), *rest), value, *samples)


@pytest.fixture(scope="module")
def roi_truth():
    return oracle(lambda *x: rtkernels.roi_align_rotated(*x, (2, 3), 0.5, 2, True, True), *roi_inputs())


def assert_close(actual, expected, tolerance=2e-5):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def dense(shape):
    return np.full(shape, np.nan, np.float32)


def gapped(shape):
    return dense([2 * size for size in shape])[(slice(1, None, 2),) * len(shape)]


def transposed(shape):
    return np.moveaxis(dense([shape[0], *shape[2:], shape[1]]), -1, 1)


def backwards(shape):
    return dense(shape)[::-1, :, ::-1]


def wider(shape):
    return np.full(shape, np.nan, np.float64)


def assert_filled(destination, expected):
    assert_close(destination, expected)
    if destination.base is not None:  # nothing between the elements was touched
        assert np.isfinite(destination.base).sum() == destination.size


frameworks_and_layouts = pytest.mark.parametrize(
    ("wrap", "layout"),
    [
        *((np.asarray, layout) for layout in (dense, gapped, transposed, backwards, wider)),
        *((torch.from_numpy, layout) for layout in (dense, gapped, transposed, wider)),
        (Foreign, gapped),
        (OldForeign, dense),
    ],
)


@frameworks_and_layouts
def test_attention(attention_truth, wrap, layout):
    expected, grad_output, expected_gradients = attention_truth
    inputs = [wrap(array) for array in attention_inputs()]
    output = ext.ms_deform_attn_forward(*inputs, im2col_step=64)
    assert isinstance(output, torch.Tensor if wrap is torch.from_numpy else np.ndarray)
    assert_close(output, expected)
    gradients = [layout(gradient.shape) for gradient in expected_gradients]
    assert (
        ext.ms_deform_attn_backward(*inputs, wrap(grad_output), *map(wrap, gradients), im2col_step=1) is None
    )
    for gradient, truth in zip(gradients, expected_gradients, strict=True):
        assert_filled(gradient, truth)


@frameworks_and_layouts
def test_roi_align(roi_truth, wrap, layout):
    expected, grad_output, (expected_gradient, _) = roi_truth
    features, rois = map(wrap, roi_inputs())
    output, gradient = layout(expected.shape), layout(expected_gradient.shape)
    assert ext.roi_align_rotated_forward(features, rois, wrap(output), **POOLING) is None
    assert_filled(output, expected)
    ext.roi_align_rotated_backward(wrap(grad_output), rois, wrap(gradient), **POOLING)
    assert_filled(gradient, expected_gradient)


def test_the_cuda_source_fills_strided_destinations(roi_truth, attention_truth):
    output = gapped(roi_truth[0].shape)
    gradients = [gapped(gradient.shape) for gradient in attention_truth[2]]
    with rtkernels.backend("emulator"):
        ext.roi_align_rotated_forward(*roi_inputs(), output, **POOLING)
        ext.ms_deform_attn_backward(*attention_inputs(), attention_truth[1], *gradients, im2col_step=64)
    for result, truth in zip([output, *gradients], [roi_truth[0], *attention_truth[2]], strict=True):
        assert_filled(result, truth)


def test_the_reference_fills_destinations_whatever_they_hold(roi_truth, attention_truth):
    expected = [roi_truth[0], roi_truth[2][0], *attention_truth[2]]
    output, *gradients = found = [torch.from_numpy(gapped(x.shape)) for x in expected]
    features, rois, *inputs = map(torch.from_numpy, [*roi_inputs(), *attention_inputs()])
    with rtkernels.backend("reference"):
        ext.roi_align_rotated_forward(features.requires_grad_(), rois, output, **POOLING)
        ext.roi_align_rotated_backward(torch.tensor(roi_truth[1]), rois, gradients[0], **POOLING)
        ext.ms_deform_attn_backward(*inputs, torch.tensor(attention_truth[1]), *gradients[1:])
    for result, truth in zip(found, expected, strict=True):
        assert_close(result.numpy(), truth)


def test_tensors_that_require_grad_and_mixed_frameworks(attention_truth):
    inputs = attention_inputs()
    tensors = [torch.tensor(array, requires_grad=array.dtype.kind == "f") for array in inputs]
    for arguments in (tensors, [tensors[0], *inputs[1:]]):
        output = ext.ms_deform_attn_forward(*arguments, im2col_step=64)
        assert not output.requires_grad
        assert_close(output, attention_truth[0])


def test_bfloat16_values_with_float32_locations(attention_truth):
    value, *others = map(torch.from_numpy, attention_inputs())
    output = ext.ms_deform_attn_forward(value.bfloat16(), *others, im2col_step=64)
    assert output.dtype == torch.bfloat16
    assert_close(output.float(), attention_truth[0], 1e-2)


def test_sample_num_is_sampling_ratio(roi_truth):
    expected, grad_output, (expected_gradient, _) = roi_truth
    early = {name.replace("sampling_ratio", "sample_num"): setting for name, setting in POOLING.items()}
    features, rois = roi_inputs()
    output, gradient = dense(expected.shape), dense(features.shape)
    ext.roi_align_rotated_forward(features, rois, output, **early)
    ext.roi_align_rotated_backward(grad_output, rois, gradient, **early)
    assert_close(output, expected)
    assert_close(gradient, expected_gradient)
    with pytest.raises(TypeError, match="both sample_num and sampling_ratio"):
        ext.roi_align_rotated_forward(features, rois, output, **POOLING, sample_num=2)


def test_an_output_that_shares_memory_with_the_input(roi_truth):
    features, rois = roi_inputs()
    output = features.ravel()[: roi_truth[0].size].reshape(roi_truth[0].shape)
    ext.roi_align_rotated_forward(features, rois, output, **POOLING)
    assert_close(output, roi_truth[0])


def test_no_boxes_give_a_zero_gradient():
    features, rois = roi_inputs()
    gradient = dense(features.shape)
    ext.roi_align_rotated_forward(features, rois[:0], dense((0, 5, 2, 3)), **POOLING)
    ext.roi_align_rotated_backward(dense((0, 5, 2, 3)), rois[:0], gradient, **POOLING)
    assert not gradient.any()


def frozen(shape):
    array = dense(shape)
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (frozen, ValueError, "is read-only"),
        (lambda shape: Foreign(frozen(shape)), ValueError, "is read-only"),
        (lambda shape: torch.zeros(1).expand(shape), ValueError, "is a broadcast view"),
        (lambda shape: dense(shape[1:]), ValueError, "has shape"),
        (lambda shape: np.zeros(shape, int), TypeError, "has dtype int64"),
        (lambda shape: dense(shape).tolist(), TypeError, "is a list"),
    ],
)
def test_a_bad_destination_is_refused_before_anything_is_written(make, error, words):
    features, rois = roi_inputs()
    with pytest.raises(error, match=f"output {words}"):
        ext.roi_align_rotated_forward(features, rois, make((9, 5, 2, 3)), **POOLING)
    with pytest.raises(error, match=f"grad_input {words}"):
        ext.roi_align_rotated_backward(random(9, 5, 2, 3), rois, make(features.shape), **POOLING)
    inputs = attention_inputs()
    others = dense(inputs[0].shape), dense(inputs[3].shape)
    with pytest.raises(error, match=f"grad_attn_weight {words}"):
        ext.ms_deform_attn_backward(*inputs, random(2, 7, 24), *others, make(inputs[4].shape), im2col_step=64)
    assert all(np.isnan(other).all() for other in others)


def test_other_level_starts_are_refused():
    inputs = attention_inputs()
    inputs[2] = np.array([6, 0])
    with pytest.raises(ValueError, match=r"level_start_index is \[6, 0\]; expected \[0, 20\]"):
        ext.ms_deform_attn_forward(*inputs, im2col_step=64)
    gradients = [dense(inputs[i].shape) for i in (0, 3, 4)]
    with pytest.raises(ValueError, match="level_start_index"):
        ext.ms_deform_attn_backward(*inputs, random(2, 7, 24), *gradients, im2col_step=64)
    with rtkernels.backend("emulator"):
        assert np.isnan(ext.ms_deform_attn_forward(*inputs, im2col_step=64)).all()


def test_load_ext_always_loads():
    module = ext.load_ext("_ext", ["ms_deform_attn_forward", "softnms", "load_ext"])
    assert module.ms_deform_attn_forward is ext.ms_deform_attn_forward
    assert module.__spec__.name == "_ext"
    for name in ("softnms", "load_ext"):
        with pytest.raises(NotImplementedError, match=rf"_ext\.{name} is not implemented"):
            getattr(module, name)(1, sigma=0.5)


WITH_JAX_ARRAYS = """
import sys
import jax, jax.numpy as jnp, pytest
from rtkernels import ext

for dtype in (jnp.float32, jnp.bfloat16):
    value = jnp.full((1, 26, 3, 8), 3, dtype)
    levels = jnp.array([[4, 5], [2, 3]]), jnp.array([0, 20])
    samples = jnp.full((1, 2, 3, 2, 4, 2), 0.5), jnp.ones((1, 2, 3, 2, 4))
    out = ext.ms_deform_attn_forward(value, *levels, *samples, im2col_step=64)
    assert isinstance(out, jax.Array) and out.dtype == dtype and (out == 24).all()
arrays = jnp.ones((1, 1, 4, 4)), jnp.zeros((1, 6)), jnp.zeros((1, 1, 2, 2))
with pytest.raises(ValueError, match="output is read-only"):
    ext.roi_align_rotated_forward(*arrays, 2, 2, 1, 2, 1, 0)
assert "torch" not in sys.modules
"""


def test_jax_arrays_are_read_but_never_written_and_torch_is_not_imported():
    subprocess.run([sys.executable, "-c", WITH_JAX_ARRAYS], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("framework", ["torch", "cupy", "foreign"])
def test_on_a_gpu(roi_truth, attention_truth, framework):
    import cupy

    wrap = {"torch": torch.from_dlpack, "cupy": cupy.asarray, "foreign": Foreign}[framework]
    output = cupy.zeros((9, 5, 2, 6), "float32")[..., ::2]
    ext.roi_align_rotated_forward(*(wrap(cupy.asarray(x)) for x in roi_inputs()), wrap(output), **POOLING)
    assert_close(output.get(), roi_truth[0])
    result = ext.ms_deform_attn_forward(*(wrap(cupy.asarray(x)) for x in attention_inputs()), im2col_step=64)
    assert_close(cupy.from_dlpack(result).get(), attention_truth[0])
