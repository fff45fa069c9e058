"""CUDA as people write it. `lab.Kernel` compiles each source with NVRTC, which holds these to CUDA's own API.

With a GPU, the same expected values judge the hardware too.
"""

import numpy as np
import pytest
import torch
from lab_helpers import before_the_store

import rtkernels
from rtkernels import lab
from rtkernels.runtime import emulator


def rows_of(expressions, prelude, inputs, device, threads):
    """Each expression's value in each thread `i`, from one launch. `inputs` are arrays by declaration."""
    stores = "\n".join(f"out[{n * threads} + i] = double({text});" for n, text in enumerate(expressions))
    top, _, body = prelude.rpartition("---")
    parameters = "".join(f"const {declaration}, " for declaration in inputs)
    kernel = lab.Kernel(
        f"{top}\n__global__ void rows({parameters}double* out) {{ int i = threadIdx.x; {body}\n{stores} }}"
    )
    assert kernel.resources(80)["rows"].registers
    out = torch.zeros(len(expressions), threads, dtype=torch.float64, device=device)
    with emulator.settings(order=5):
        kernel(*(x.to(device) for x in inputs.values()), out, blocks=1, threads=threads)
    return dict(zip(expressions, out.cpu(), strict=True))


def assert_rows(found, expected, **tolerances):
    expected = {text: torch.as_tensor(row).double().expand_as(found[text]) for text, row in expected.items()}
    torch.testing.assert_close(found, expected, **{"rtol": 0, "atol": 0} | tolerances, equal_nan=True)


HALVES = {
    torch.float16: ("half", "half", "half2"),
    torch.bfloat16: ("bfloat16", "nv_bfloat16", "nv_bfloat162"),
}


@pytest.mark.parametrize("dtype", HALVES)
def test_half_intrinsics_round_once(dtype, device):
    word, one, two = HALVES[dtype]
    torch.manual_seed(0)
    pairs = (torch.randn(3, 256, 2) * 10 ** torch.randint(-5, 3, (3, 256, 2)).float()).to(dtype)
    pairs[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])[:, None]
    pairs[1, 3] = pairs[0, 3]
    (a, b, c), (high_a, high_b, high_c) = pairs.double().permute(2, 0, 1)
    wide = torch.randn(256) * 10 ** torch.randint(-9, 7, (256,)).float()
    grid = torch.arange(-(2**15), 2**15).short().view(dtype).double()
    grid = grid[~grid.isnan()].unique()

    def down(x):
        return grid[torch.searchsorted(grid, x.double(), right=True) - 1]

    def near(x):
        """Torch's own conversion from float64 rounds twice."""
        low, high = down(x.nan_to_num(0)), -down(-x.nan_to_num(0))
        decided = (low + high).isfinite() & (x - low != high - x) & x.isfinite()
        return torch.where(decided, torch.where(x - low < high - x, low, high), x.to(dtype).double())

    exact = {
        "__hadd(a, b)": near(a + b),
        "__hsub(__hmul_rn(a, b), c)": near(near(a * b) - c),
        "__hfma(a, b, c)": near(a * b + c),
        "__hfma_relu(a, b, c)": near(a * b + c).relu(),
        "__hmul_sat(a, b)": near(a * b).nan_to_num(0).clamp(0, 1),
        "__hfma2(A, B, C).y": near(high_a * high_b + high_c),
        "(A * B).y": near(high_a * high_b),
        "__hsub2(A, __lowhigh2highlow(B)).x": near(a - high_b),
        "__high2float(__hneg2(__habs2(A)))": -high_a.abs(),
        "__hmax2(A, B).y": high_a.fmax(high_b),
        "__hmin_nan(a, b)": a.minimum(b),
        "__hne(a, b)": (a != b) & ~a.isnan(),
        "__hgeu(a, b)": ~(a < b),
        "__hlt2(A, B).y": high_a < high_b,
        "__hble2(A, B)": (a <= b) & (high_a <= high_b),
        "__hgt2_mask(A, B)": (a > b) * 0xFFFF + (high_a > high_b) * 0xFFFF0000,
        "__hisinf(a)": a.isinf() * a.sign(),
        "h2floor(A).y": high_a.floor(),
        f"__{word}22float2(__highs2{word}2(A, B)).y": high_b,
        f"__floats2{word}2_rn(1, wide[i]).y": wide.to(dtype),
        f"__float2{word}_rd(wide[i])": down(wide),
        f"__float2{word}_ru(wide[i])": -down(-wide),
        f"__float2{word}_rz(wide[i])": down(wide.abs()) * wide.sign(),
        f"__double2{word}(1 + {torch.finfo(dtype).eps / 2} + 1e-12)": 1 + torch.finfo(dtype).eps,
        f"__{word}2int_rn(a)": a.nan_to_num(0).round().clamp(-(2**31), 2**31 - 1),
        f"__{word}2ushort_rd(a)": a.nan_to_num(0).floor().clamp(0, 65535),
        f"__int2{word}_rz(-2051 * i)": -down(2051 * torch.arange(256)),
        f"__{word}_as_short(c)": pairs[2, :, 0].view(torch.int16),
        "__shfl_xor_sync(~0u, B, 1).y": high_b[torch.arange(256) ^ 1],
    }
    rough = {"hexp(b)": b.exp(), "h2rsqrt(B).y": high_b.rsqrt(), "__h2div(B, C).x": b / c, "hsin(c)": c.sin()}
    prelude = f"{two} A = x[i], B = x[256 + i], C = __ldg(x + 512 + i); {one} a = A.x, b = B.x, c = C.x;"
    found = rows_of([*exact, *rough], prelude, {f"{two}* x": pairs, "float* wide": wide}, device, 256)
    assert_rows({text: found[text] for text in exact}, exact)
    limits = torch.finfo(dtype)
    rough = {text: row.to(dtype) for text, row in rough.items()}
    assert_rows({text: found[text] for text in rough}, rough, rtol=2 * limits.eps, atol=limits.tiny)


def test_a_vector_pointer_takes_its_elements_at_any_address(device):
    total = lab.Kernel(
        "__global__ void total(const half2* x, half2* sum) { atomicAdd(sum, x[threadIdx.x]); }"
    )
    x, sums = torch.arange(9, dtype=torch.float16, device=device), torch.zeros(3, device=device).half()
    total(x[1:], sums[1:], threads=4)
    assert sums.tolist() == [0, 1 + 3 + 5 + 7, 2 + 4 + 6 + 8]


def bits(members):
    return (members * 2 ** np.arange(members.shape[-1])).sum(-1)


def test_warp_matches_and_reductions(device):
    x = np.random.default_rng(0).integers(-3, 4, (2, 32))
    odd, same = np.arange(32) % 2, x[:, :, None] == x[:, None]
    expected = {
        "__match_any_sync(~0u, x[i])": bits(same),
        "__match_any_sync(side, double(x[i]))": bits(same & (odd[:, None] == odd)),
        "__match_all_sync(side, i % 2, &flag)": bits(odd[:, None] == odd),
        "flag": 1,
        "__match_all_sync(~0u, x[i], &flag)": 0,
        "__reduce_add_sync(~0u, x[i])": x.sum(1, keepdims=True),
        "__reduce_min_sync(side, x[i] + i)": np.tile(
            (x + np.arange(64).reshape(2, 32)).reshape(2, 16, 2).min(1), 16
        ),
        "__reduce_max_sync(~0u, unsigned(x[i]))": (x % 2**32).max(1, keepdims=True),
        "__reduce_xor_sync(~0u, x[i])": np.bitwise_xor.reduce(x % 2**32, 1, keepdims=True),
        "__reduce_or_sync(side, 1u << i % 32)": bits(odd[:, None] == odd),
        "__reduce_and_sync(~0u, 64 + i)": np.array([[64], [96]]),
    }
    prelude = "int flag; unsigned side = 0x55555555u << i % 2;"
    found = rows_of(expected, prelude, {"int* x": torch.tensor(x).int()}, device, 64)
    assert_rows(found, {text: np.broadcast_to(row, (2, 32)).flatten() for text, row in expected.items()})


@pytest.mark.parametrize("mode", ["auto", "emulator"])
def test_the_active_mask_follows_branches_loops_and_exits(mode):
    prelude = """
    if (i == 7) return;
    unsigned branch, last = 0;
    if (i % 3) branch = __activemask(); else branch = __activemask();
    for (int turn = 0; turn < i % 4; ++turn) last = __activemask();
    """
    texts = "branch", "last", "__activemask()", "__reduce_add_sync(__activemask(), 1)"
    with rtkernels.backend(mode):
        found, i = rows_of(texts, prelude, {}, "cpu", 40), np.arange(40)
    together = (i[:, None] // 32 == i // 32) & (i != 7) & (i[:, None] != 7)
    groups = (i[:, None] % 3 > 0) == (i % 3 > 0), (i % 4 >= i[:, None] % 4) & (i[:, None] % 4 > 0), True
    masks = [((together & group) * 2 ** (i % 32)).sum(1) for group in groups]
    assert_rows(found, dict(zip(texts, [*masks, together.sum(1)], strict=True)))


GROUPS = """
#include <cstdint>
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
namespace cg = cooperative_groups;
__device__ int mirrored(cg::thread_group group, int* shared, int value) {
  shared[group.thread_rank()] = value;
  group.sync();
  value = shared[group.size() - 1 - group.thread_rank()];
  cg::sync(group);
  return value;
}
---
__shared__ int shared[64];
cg::thread_block block = cg::this_thread_block();
cg::thread_block_tile<32> warp = cg::tiled_partition<32>(block);
auto tile = cg::tiled_partition<8>(warp);
int same;
"""


def test_cooperative_groups(device):
    i, x = np.arange(64), np.random.default_rng(1).integers(-3, 4, 64)
    rank, tiles = i % 8, x.reshape(8, 8)
    expected = {
        "mirrored(block, shared, x[i])": x[::-1].copy(),
        "mirrored(cg::tiled_partition(block, 4), shared + i / 4 * 4, x[i])": x[i ^ 3],
        "block.thread_index().x + cg::this_grid().size()": i + 64,
        "tile.thread_rank() + 10 * tile.meta_group_rank() + 100 * tile.meta_group_size()": (
            rank + i % 32 // 8 * 10 + 400
        ),
        "warp.meta_group_rank() * tile.size()": i // 32 * 8,
        "tile.shfl(x[i], 10)": tiles[:, 2].repeat(8),
        "tile.shfl_down(x[i], 3)": x[np.where(rank < 5, i + 3, i)],
        "tile.shfl_up(x[i], 3)": x[np.where(rank >= 3, i - 3, i)],
        "warp.shfl_xor(make_float4(0, 0, 0, x[i]), 16).w": x[i ^ 16],
        "tile.ballot(x[i] > 0)": bits(tiles > 0).repeat(8),
        "tile.any(x[i] == 3) + 2 * tile.all(x[i] < 3)": np.where((tiles == 3).any(1), 1, 2).repeat(8),
        "tile.match_any(x[i])": bits(tiles[:, :, None] == tiles[:, None]).ravel(),
        "tile.match_all(i / 8, same)": 255,
        "cg::reduce(warp, float(x[i]), cg::plus<float>())": x.reshape(2, 32).sum(1).repeat(32),
        "cg::reduce(tile, x[i], cg::less<int>())": tiles.min(1).repeat(8),
        "cg::reduce(tile, x[i], cg::greater<int>())": tiles.max(1).repeat(8),
        "cg::inclusive_scan(tile, x[i])": tiles.cumsum(1).ravel(),
        "cg::exclusive_scan(tile, x[i])": tiles.cumsum(1).ravel() - x,
        "cg::binary_partition(warp, i % 4 == 0).size()": np.where(i % 4, 24, 8),
        "cg::labeled_partition(warp, i % 4).thread_rank()": i % 32 // 4,
    }
    if device == "cpu":  # a GPU promises no such convergence
        expected["i % 2 ? cg::coalesced_threads().shfl(i, 1) : 0"] = i % 2 * (i // 32 * 32 + 3)
    assert_rows(rows_of(expected, GROUPS, {"int32_t* x": torch.tensor(x).int()}, device, 64), expected)


def test_a_tiles_barrier_does_not_order_the_block():
    kernel = lab.Kernel("""#include <cooperative_groups.h>
    #include <stdint.h>
    using namespace cooperative_groups;
    __global__ void swap(int32_t* out) {
      __shared__ int shared[64];
      shared[threadIdx.x] = 1;
      tiled_partition<32>(this_thread_block()).sync();
      out[threadIdx.x] = shared[63 - threadIdx.x];
    }""")
    with rtkernels.backend("emulator"), pytest.raises(lab.KernelFault, match=r"kernel\.cu:8.*barrier"):
        kernel(np.zeros(64, np.int32), threads=64)


def test_fixed_width_integers_are_parameters_too(device):
    kernel = lab.Kernel("""#include <cstdint>
    __global__ void widen(const uint8_t* x, std::int64_t* y, int64_t add) { *y = *x + add + INT32_MIN; }""")
    y = torch.zeros(1, dtype=torch.int64, device=device)
    kernel(torch.tensor([200], dtype=torch.uint8, device=device), y, 2**40, threads=1)
    assert y.item() == 200 + 2**40 - 2**31


def test_what_the_cpu_lacks_is_named_and_quoted():
    kernel = lab.Kernel("""#include <cooperative_groups.h>
    __global__ void wait(float* y) {
      cooperative_groups::this_grid().sync();
    }""")
    with pytest.raises(
        lab.CompileError, match=r"^kernel\.cu:3: .* barriers across a grid\n +3 \| cooperative"
    ):
        kernel(np.ones(1, "f"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would check it")
def test_a_valid_kernel_that_cannot_be_emulated_is_not_checked():
    variant = lab.Variant("ms_deform_attn", before_the_store('asm volatile("pmevent 0;");'))
    report = lab.check(variant)
    assert not report and not report.checked and report.failure is None
    assert "is not checked" in repr(report) and "the instruction `pmevent`" in repr(report)
    assert "pass" not in repr(report) and "FAILS" not in repr(report)
    assert "not checked, not timed" in repr(lab.bench(variant, inputs="rf-detr"))
