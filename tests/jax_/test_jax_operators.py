"""`rtkernels.jax` under jit, grad and vmap, against the same calls on torch tensors."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from commands import execute_python

import rtkernels
import rtkernels.jax

SHAPES = [(4, 5), (2, 3)]


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).random(shape, np.float32)


def attention_inputs(seed=0, queries=7):
    samples = random(2, queries, 3, 2, 4, 2, seed=seed) * 1.4 - 0.2, random(2, queries, 3, 2, 4, seed=seed)
    return [random(2, 26, 3, 8, seed=seed), *samples]


def roi_inputs(seed=0, boxes=9):
    return [random(2, 5, 13, 17, seed=seed), random(boxes, 6, seed=seed) * np.float32([2, 34, 26, 20, 20, 6])]


def attend(package, value, locations, weights):
    return package.ms_deform_attn(value, SHAPES, locations, weights)


def attend_unevenly(package, value, locations, weights):
    samples = locations.reshape(2, 7, 3, 8, 2), weights.reshape(2, 7, 3, 8)
    return package.ms_deform_attn(value, SHAPES, *samples, points_per_level=[5, 3], method="discrete")


def attend_fused(package, value, offsets, logits):
    return package.ms_deform_attn_fused(value, SHAPES, logits[:, :, 0], offsets, logits.reshape(2, 7, 3, 8))


def pool(package, features, rois):
    return package.roi_align_rotated(features, rois, (2, 3), 0.5, 0, True, True)


def pool_pyramid(package, features, rois):
    levels = [features, features[:, :, ::2, ::2] * 3]
    return package.multi_level_roi_align_rotated(
        levels, rois, (2, 3), [0.5, 0.25], 2, False, finest_scale=4, box_grad=True
    )


def box_inputs(seed=0):
    return [random(8, 5, seed=seed + i) * np.float32([3, 3, 4, 4, 6]) + 1 for i in (0, 9)]


def overlap(package, first, second):
    return package.box_iou_rotated(first, second, "iof", aligned=True)


def in_torch(function, inputs):
    """The result, and the gradients of the sum of its sines."""
    leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in inputs]
    with rtkernels.backend("reference"):
        result = function(rtkernels, *leaves)
    gradients = torch.autograd.grad(result.sin().sum(), leaves, materialize_grads=True)
    return [x.detach().numpy() for x in (result, *gradients)]


def in_jax(function):
    def loss(*inputs):
        result = function(rtkernels.jax, *inputs)
        return jnp.sin(result).sum(), result

    def result_and_gradients(*inputs):
        gradients, result = jax.grad(loss, range(len(inputs)), has_aux=True)(*inputs)
        return [result, *gradients]

    return result_and_gradients


def assert_all_close(actual, expected, tolerance=5e-5):
    for found, truth in zip(actual, expected, strict=True):
        assert isinstance(found, jax.Array)
        assert found.shape == truth.shape
        np.testing.assert_allclose(np.asarray(found, np.float64), truth, rtol=tolerance, atol=tolerance)


operators = pytest.mark.parametrize(("function", "make"), [(attend, attention_inputs), (pool, roi_inputs)])


@pytest.mark.parametrize(
    ("function", "make"),
    [
        (attend, attention_inputs),
        (attend_unevenly, attention_inputs),
        (attend_fused, attention_inputs),
        (pool, roi_inputs),
        (pool_pyramid, roi_inputs),
        (overlap, box_inputs),
    ],
)
def test_jit_and_grad(function, make):
    assert_all_close(jax.jit(in_jax(function))(*make()), in_torch(function, make()))


@operators
def test_eager_calls_equal_the_torch_kernels_and_compile_once(function, make, caplog):
    expected = function(rtkernels, *map(torch.tensor, make())).numpy()
    function(rtkernels.jax, *make(seed=1))
    with jax.log_compiles():
        np.testing.assert_array_equal(function(rtkernels.jax, *make()), expected)
    assert "Compiling" not in caplog.text


@operators
@pytest.mark.parametrize("shared_values", [False, True])
def test_vmap(function, make, shared_values):
    items = [make(seed) for seed in range(3)]
    if shared_values:
        items = [[items[0][0], *item[1:]] for item in items]
    stacked = [np.stack(arrays, axis=1) for arrays in zip(*items, strict=True)]
    axes = [1] * len(stacked)
    if shared_values:
        stacked[0], axes[0] = items[0][0], None
    expected = [
        np.stack(arrays) for arrays in zip(*(in_torch(function, item) for item in items), strict=True)
    ]
    assert_all_close(jax.jit(jax.vmap(in_jax(function), axes))(*stacked), expected)


def test_grad_of_vmap_sums_over_a_shared_input():
    features, rois = roi_inputs()

    def loss(features):
        return jnp.sin(
            jax.vmap(lambda boxes: pool(rtkernels.jax, features, boxes))(rois.reshape(3, 3, 6))
        ).sum()

    assert_all_close([jax.grad(loss)(features)], in_torch(pool, [features, rois])[1:2])


@pytest.mark.parametrize("shapes", [SHAPES, np.array(SHAPES)], ids=["list", "array"])
def test_level_sizes_as_a_traced_argument(shapes):
    def loss(value, shapes, locations, weights):
        return jnp.sin(rtkernels.jax.ms_deform_attn(value, shapes, locations, weights)).sum()

    value, *samples = attention_inputs()
    assert_all_close(
        [jax.jit(jax.grad(loss))(value, shapes, *samples)], in_torch(attend, [value, *samples])[1:2]
    )


@operators
def test_bfloat16_values_with_float32_coordinates(function, make):
    values, *others = make()
    values = jnp.asarray(values, jnp.bfloat16)
    found = jax.jit(in_jax(function))(values, *others)
    assert [x.dtype for x in found[:3]] == [jnp.bfloat16, jnp.bfloat16, jnp.float32]
    assert_all_close(found[:2], in_torch(function, [np.asarray(values, np.float32), *others])[:2], 3e-2)


@pytest.mark.parametrize(("function", "inputs"), [(attend, attention_inputs(0, 0)), (pool, roi_inputs(0, 0))])
def test_no_queries_or_boxes(function, inputs):
    assert_all_close(jax.jit(in_jax(function))(*inputs), in_torch(function, inputs))


@pytest.mark.parametrize("modulated", [False, True])
def test_deform_conv2d(modulated):
    def convolve(package, input, offset, weight, bias=None, mask=None):
        return package.deform_conv2d(input, offset, weight, bias, 1, 1, 1, mask)

    shapes = [(2, 8, 5, 7), (2, 18, 5, 7), (6, 8, 3, 3), (6,), (2, 9, 5, 7)][: 3 + 2 * modulated]
    test_jit_and_grad(convolve, lambda: [random(*shape, seed=i) for i, shape in enumerate(shapes)])


def test_pairwise_iou_is_a_constant():
    first, second = box_inputs()
    expected = rtkernels.box_iou_rotated(first, second[:3])
    np.testing.assert_array_equal(jax.jit(rtkernels.jax.box_iou_rotated)(first, second[:3]), expected)
    assert not jax.grad(lambda x: rtkernels.jax.box_iou_rotated(x, second).sum())(first).any()


def test_gradients_under_shard_map():
    """The boxes are split between two devices, which share the features."""
    program = """
        import jax, numpy as np, rtkernels.jax
        from jax.sharding import Mesh, PartitionSpec as P
        random = np.random.default_rng(0).random
        inputs = random((2, 5, 13, 17), "f"), random((8, 6), "f") * np.float32([2, 17, 13, 9, 9, 6])
        pool = lambda *x: rtkernels.jax.roi_align_rotated(*x, 2, box_grad=True)
        split = jax.shard_map(pool, mesh=Mesh(jax.devices(), "i"), in_specs=(P(), P("i")), out_specs=P("i"))
        found, expected = (jax.grad(lambda *x: (f(*x) ** 2).sum(), (0, 1))(*inputs) for f in (split, pool))
        assert len(jax.devices()) == 2 and all(x.any() for x in expected)
        for pair in zip(found, expected):
            np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-6)
    """
    execute_python(program, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")


def test_bad_arguments_are_refused_while_tracing():
    value, locations, weights = attention_inputs()
    with pytest.raises(ValueError, match="attention_weights has shape"):
        jax.eval_shape(lambda: attend(rtkernels.jax, value, locations, weights[:1]))
    with pytest.raises(ValueError, match="add up to 26 pixels"):
        jax.eval_shape(lambda: attend(rtkernels.jax, value[:, 1:], locations, weights))
    with pytest.raises(TypeError, match="expected integers"):
        rtkernels.jax.ms_deform_attn(value, [(4, 5.0), (2, 3)], locations, weights)
    with pytest.raises(TypeError, match="input has dtype int32"):
        pool(rtkernels.jax, jnp.zeros((1, 1, 2, 2), int), roi_inputs()[1])
    with pytest.raises(TypeError, match="rois is a Tensor"):
        pool(rtkernels.jax, roi_inputs()[0], torch.zeros(1, 6))


def test_a_bad_roi_is_an_error_when_the_call_runs():
    features, rois = roi_inputs()
    rois[3, 0] = 2
    with pytest.raises(Exception, match=r"rois\[3\] has batch index 2"):
        pool(rtkernels.jax, features, rois).block_until_ready()


def test_roi_aligns_second_derivative_by_the_features():
    features, rois = roi_inputs()
    first = jax.grad(lambda x: (pool(rtkernels.jax, x, rois) ** 2).sum())
    # The loss is quadratic, so the gradient is linear, and its own derivative.
    found = jax.grad(lambda x: (first(x) * features).sum())(features)
    np.testing.assert_allclose(found, first(features), atol=1e-5)


def test_other_second_derivatives_and_forward_mode_are_errors():
    value, points = np.ones((1, 6, 1, 2), np.float32), np.full((1, 1, 1, 1, 1, 2), 0.3, np.float32)

    def loss(x):
        return (rtkernels.jax.ms_deform_attn(x, [(2, 3)], points, points[..., 0]) ** 2).sum()

    with pytest.raises(NotImplementedError, match="no second derivative"):
        jax.grad(lambda x: jax.grad(loss)(x).sum())(value)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(loss, (value,), (value,))


def test_splats_and_correlates_first_and_second_derivatives():
    def penalty(package, grad, values, points, weights):
        def loss(values, points):
            return (
                package.correlate(values, package.splat(values, points, (6, 9), weights), points) ** 2
            ).sum()

        return (grad(loss, 1)(values, points) ** 2).sum()

    inputs = random(2, 5, 2, 16), random(2, 5, 2, 3, 2) * 6, random(2, 5, 2, 3)
    found = jax.grad(penalty, (2, 3, 4))(rtkernels.jax, jax.grad, *inputs)
    with rtkernels.backend("reference"):
        tensors = [torch.tensor(x, dtype=torch.float64) for x in inputs]
        expected = torch.func.grad(penalty, (2, 3, 4))(rtkernels, torch.func.grad, *tensors)
    for ours, right in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, right, atol=1e-4 * right.abs().max().item())


def test_samples_first_and_second_derivatives():
    def penalty(sample, grad, value, points, weights, origin):
        def loss(*inputs):
            return (sample(*inputs[:3], origin=inputs[3]) ** 2).sum()

        return sum((x**2).sum() for x in grad(loss, (0, 1, 2, 3))(value, points, weights, origin))

    random = np.random.default_rng(0)
    shapes = (2, 4, 5, 2, 16), (2, 3, 2, 3, 2), (2, 1), (3, 1, 1, 2)
    inputs = [random.random(shape, np.float32) for shape in shapes]
    found = jax.grad(penalty, (2, 3, 4, 5))(rtkernels.jax.sample, jax.grad, *inputs)
    with rtkernels.backend("reference"):
        tensors = [torch.from_numpy(x).double() for x in inputs]
        expected = torch.func.grad(penalty, (2, 3, 4, 5))(rtkernels.sample, torch.func.grad, *tensors)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * theirs.abs().max().item())


WITHOUT_TORCH = """
import sys
import jax, jax.numpy as jnp
import rtkernels.jax as ops

def loss(maps):
    pooled = ops.roi_align_rotated(maps, jnp.array([[0, 4, 4, 3, 2, 0.5]]), 2)
    value = maps.reshape(1, 64, 1, 8)
    samples = jnp.full((1, 1, 1, 1, 4, 2), 0.4), jnp.ones((1, 1, 1, 1, 4))
    attended = ops.ms_deform_attn(value, [(8, 8)], *samples)
    return pooled.sum() + attended.sum()

# Inside the map, the weights of each sample add up to 1: 32 pooled values, and 4 samples of 8 channels.
totals = jax.jit(jax.vmap(jax.grad(loss)))(jnp.ones((2, 1, 8, 8, 8))).reshape(2, -1).sum(1)
assert jnp.allclose(totals, 64), totals
assert "torch" not in sys.modules
"""


def test_torch_is_never_imported():
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], check=True)


@pytest.mark.gpu
@operators
def test_on_a_gpu(function, make):
    if jax.default_backend() != "gpu":
        pytest.skip("needs a CUDA build of JAX")
    assert_all_close(jax.jit(in_jax(function))(*map(jnp.asarray, make())), in_torch(function, make()))
