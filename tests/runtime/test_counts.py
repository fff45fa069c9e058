"""The emulator's counts, against closed forms."""

import math

import numpy as np
import pytest

from rtkernels.runtime import emulator
from rtkernels.runtime.arrays import from_numpy
from rtkernels.runtime.cuda.launch import CudaKernel
from rtkernels.runtime.emulator import Counts
from rtkernels.runtime.host import NumpyHost
from rtkernels.runtime.route import Overrides

SOURCE = """
__constant__ float factors[2] = {1, 2};
extern "C" __global__ void probe(const float* in, float* out, int way, int stride, int offset) {
  __shared__ float4 vectors[1100];
  float* words = reinterpret_cast<float*>(vectors);
  const int own = blockIdx.x * blockDim.x + threadIdx.x, at = own * stride + offset;
  if (way >= 10) {
    for (int i = threadIdx.x; i < 4400; i += blockDim.x) words[i] = i;
    __syncthreads();
  }
  float sum = 0;
  if (way == 0) sum = in[at] * factors[own % 2];
  if (way == 1) {
    const float4 four = reinterpret_cast<const float4*>(in)[at];
    sum = four.x + four.y + four.z + four.w;
  }
  if (way == 2)
    for (int i = 0; i <= own % 32 / 8; ++i) sum += in[i * 32 + own % 32];
  if (way == 3) atomicAdd(out + 4096 + at, 1.f);
  if (way == 4) atomicAdd(reinterpret_cast<float4*>(out + 4096) + at, make_float4(1, 1, 1, 1));
  if (way == 10) sum = words[at];
  if (way == 11) {
    const float4 four = vectors[at];
    sum = four.x + four.y + four.z + four.w;
  }
  if (way == 12) sum = reinterpret_cast<double*>(vectors)[at];
  if (way == 13) sum = reinterpret_cast<unsigned char*>(vectors)[at];
  if (way == 14) atomicAdd(words + at, 1.f);
  out[own] = sum;
}"""
PROBE = CudaKernel("probe.cu", "probe", {}, Overrides({"probe.cu": SOURCE}))
WORDS, VECTORS, RAGGED, ATOMIC, VECTOR_ATOMIC = range(5)
SHARED_WORDS, SHARED_VECTORS, SHARED_DOUBLES, SHARED_BYTES, SHARED_ATOMIC = range(10, 15)


def launch(way, stride=1, offset=0, blocks=1, threads=32):
    arrays = [from_numpy(np.zeros(16384, np.float32)) for _ in range(2)]
    PROBE.launch(NumpyHost("emulator"), blocks, threads, *arrays, way, stride, offset)


def counted(way, stride=1, offset=0, blocks=1, threads=32):
    """Without the sectors of the last store."""
    with emulator.counting() as found:
        launch(way, stride, offset, blocks, threads)
    return found["probe"]._replace(sectors=found["probe"].sectors - blocks * threads // 8)


@pytest.mark.parametrize("stride", [0, 1, 2, 3, 8, 33])
@pytest.mark.parametrize("order", [0, 7])
def test_a_warp_reads_a_sector_for_every_eight_words_that_it_spans(stride, order):
    with emulator.settings(order=order):
        assert counted(WORDS, stride, blocks=3, threads=64) == Counts(6 * min(32, max(1, 4 * stride)))


def test_an_offset_costs_a_sector_and_a_partial_warp_saves_some():
    assert counted(WORDS, offset=1) == Counts(5)
    assert counted(WORDS, threads=40) == Counts(5)


@pytest.mark.parametrize(("stride", "sectors"), [(0, 1), (1, 16), (2, 32)])
def test_a_vector_is_one_request(stride, sectors):
    assert counted(VECTORS, stride) == Counts(sectors)


def test_lanes_that_leave_a_loop_ask_for_no_more():
    assert counted(RAGGED) == Counts(4 + 3 + 2 + 1)


def test_atomics_count_by_thread():
    assert counted(ATOMIC, blocks=2) == Counts(8, 64)
    assert counted(ATOMIC, 0) == Counts(1, 32)
    assert counted(VECTOR_ATOMIC) == Counts(16, 32)
    assert counted(SHARED_ATOMIC) == Counts()


@pytest.mark.parametrize("stride", [0, 1, 2, 3, 4, 6, 8, 16, 32, 33])
@pytest.mark.parametrize(("way", "words"), [(SHARED_WORDS, 1), (SHARED_DOUBLES, 2), (SHARED_VECTORS, 4)])
def test_bank_conflicts_follow_the_strides_common_factor_with_the_banks(way, words, stride):
    passes = math.gcd(stride, 32 // words) if stride else 1
    assert counted(way, stride) == Counts(bank_conflicts=words * (passes - 1))


def test_bytes_of_one_word_do_not_conflict():
    assert counted(SHARED_BYTES) == Counts()
    assert counted(SHARED_BYTES, 128) == Counts(bank_conflicts=31)


def test_launches_add_up_within_the_block_only():
    with emulator.counting() as found:
        launch(ATOMIC)
        launch(ATOMIC)
    launch(ATOMIC)
    assert found == {"probe": Counts(16, 64)}
