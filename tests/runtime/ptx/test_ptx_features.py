"""CUDA's libraries and special hardware."""

import ctypes
import struct

import numpy as np
import pytest
import torch
from ptx_kernels import OPTIONS, Kernel

from rtkernels.runtime import ptx
from rtkernels.runtime.cuda import nvrtc


def test_cubs_block_and_warp_algorithms(mode):
    kernel = Kernel("""
    #include <cub/block/block_radix_sort.cuh>
    #include <cub/block/block_reduce.cuh>
    #include <cub/block/block_scan.cuh>
    #include <cuda/std/tuple>
    extern "C" __global__ void k(int* keys, int* sums, float* totals) {
      using Sort = cub::BlockRadixSort<int, 64, 2>;
      using Scan = cub::BlockScan<int, 64>;
      using Reduce = cub::BlockReduce<float, 64>;
      using Warp = cub::WarpReduce<float, 16>;
      __shared__ Sort::TempStorage sort;
      __shared__ Scan::TempStorage scan;
      __shared__ Reduce::TempStorage reduce;
      __shared__ Warp::TempStorage warp[4];
      const int i = threadIdx.x;
      int own[2] = {keys[2 * i], keys[2 * i + 1]};
      auto [whole, part] =
          cuda::std::make_tuple(Reduce(reduce).Sum(float(own[0])), Warp(warp[i / 16]).Sum(own[1]));
      Scan(scan).ExclusiveSum(own[0], sums[i]);
      if (i == 0) totals[4] = whole;
      if (i % 16 == 0) totals[i / 16] = part;
      Sort(sort).Sort(own);
      keys[2 * i] = own[0], keys[2 * i + 1] = own[1];
    }""")
    x = np.random.default_rng(0).integers(-999, 999, 128, np.int32)
    kernel(1, 64, keys := x.copy(), sums := np.zeros(64, np.int32), totals := np.zeros(5, "f"), mode=mode)
    assert keys.tolist() == sorted(x)
    assert sums.tolist() == (x[::2].cumsum() - x[::2]).tolist()
    assert totals.tolist() == [*x[1::2].reshape(4, 16).sum(1), x[::2].sum()]


def halves(dtype, *shape):
    """Small integers, so that every order of summing is exact, and their bits."""
    x = torch.randint(-4, 5, shape).float()
    return x.numpy(), x.to(dtype).view(torch.int16).numpy()


@pytest.mark.parametrize(
    ("half", "total", "shape", "layouts"),
    [
        ("half", "float", (16, 16, 16), "row col row"),
        ("half", "half", (8, 32, 16), "col row col"),
        ("__nv_bfloat16", "float", (32, 8, 16), "col col row"),
    ],
)
def test_wmma(half, total, shape, layouts, mode):
    (m, n, k), (of_a, of_b, of_c) = shape, layouts.split()
    kernel = Kernel(f"""#include <cuda_bf16.h>
    #include <mma.h>
    using namespace nvcuda::wmma;
    extern "C" __global__ void k(const {half}* a, const {half}* b, {total}* c) {{
      fragment<matrix_a, {m}, {n}, {k}, {half}, {of_a}_major> A;
      fragment<matrix_b, {m}, {n}, {k}, {half}, {of_b}_major> B;
      fragment<accumulator, {m}, {n}, {k}, {total}> C;
      c += threadIdx.x / 32 * 1024;
      load_matrix_sync(A, a, 32), load_matrix_sync(B, b, 32), load_matrix_sync(C, c, 32, mem_{of_c}_major);
      mma_sync(C, A, B, C);
      for (auto& x : C.x) x += x;
      store_matrix_sync(c, C, 32, mem_{of_c}_major);
    }}""")
    dtype = torch.float16 if half == "half" else torch.bfloat16
    (a, a_bits), (b, b_bits), (c, _) = halves(dtype, 32, 32), halves(dtype, 32, 32), halves(dtype, 2, 32, 32)
    kernel(1, 64, a_bits, b_bits, out := c.astype("f2" if total == "half" else "f4"), mode=mode)
    a, b, c, out = (
        x if of == "row" else x.swapaxes(-1, -2) for x, of in ((a, of_a), (b, of_b), (c, of_c), (out, of_c))
    )
    c[:, :m, :n] = 2 * (a[:m, :k] @ b[:k, :n] + c[:, :m, :n])
    np.testing.assert_array_equal(out, c)


@pytest.mark.parametrize(("kind", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_mma_by_way_of_cp_async_and_ldmatrix(kind, dtype, mode):
    """Row 15 of A is copied only in part, and the rest of it becomes zero."""
    kernel = Kernel(
        r"""extern "C" __global__ void k(const short* a, const short* b, float* c) {
      __shared__ __align__(16) short A[16][16], B[16][8];
      const int lane = threadIdx.x;
      auto shared = [](void* p) { return unsigned(__cvta_generic_to_shared(p)); };
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                   :: "r"(shared(A[0] + 8 * lane)), "l"(a + 8 * lane),
                      "r"(lane < 30 ? 16 : lane == 30 ? 6 : 0));
      asm volatile("cp.async.ca.shared.global [%0], [%1], 8;"
                   :: "r"(shared(B[0] + 4 * lane)), "l"(b + 4 * lane));
      asm volatile("cp.async.wait_all;" ::: "memory");
      __syncwarp();
      unsigned x[4], y[2];
      float z[4] = {1, 1, 1, 1};
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                   : "r"(shared(&A[lane % 16][lane / 16 * 8])));
      asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                   : "=r"(y[0]), "=r"(y[1]) : "r"(shared(B[lane % 16])));
      asm("mma.sync.aligned.m16n8k16.row.col.f32.KIND.KIND.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
          "{%0, %1, %2, %3};" : "+f"(z[0]), "+f"(z[1]), "+f"(z[2]), "+f"(z[3])
          : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[0]), "r"(y[1]));
      asm("mma.sync.aligned.m16n8k8.row.col.f32.KIND.KIND.f32 {%0, %1, %2, %3}, {%4, %5}, {%6},"
          "{%0, %1, %2, %3};"
          : "+f"(z[0]), "+f"(z[1]), "+f"(z[2]), "+f"(z[3]) : "r"(x[0]), "r"(x[1]), "r"(y[0]));
      for (int i = 0; i < 4; ++i) c[(lane / 4 + i / 2 * 8) * 8 + lane % 4 * 2 + i % 2] = z[i];
    }""".replace("KIND", kind)
    )
    (a, a_bits), (b, b_bits) = halves(dtype, 16, 16), halves(dtype, 16, 8)
    kernel(1, 32, a_bits, b_bits, c := np.zeros((16, 8), "f"), mode=mode)
    a[15, 3:] = 0
    np.testing.assert_array_equal(c, 1 + a @ b + a[:, :8] @ b[:8])


def test_variables_and_functions_that_are_not_inlined(mode):
    kernel = Kernel("""
    struct Three { char tag; double wide; int list[3]; };
    __constant__ float factors[3] = {1, 2.5, -4};
    __device__ int calls, table[4] = {5, 6, 7, 8}, *middle = table + 2;
    __device__ int twice(int x) { return 2 * x; }
    __device__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
    __device__ struct { char tag; int (*function)(int); } functions[] = {{1, twice}, {2, fibonacci}};
    __device__ __noinline__ Three changed(Three x, int at) { x.list[at] += x.tag + threadIdx.x; return x; }
    __device__ __noinline__ int reversed(int x) {
      __shared__ int words[40];
      words[threadIdx.x] = x, atomicAdd(&calls, 1);
      __syncthreads();
      return words[39 - threadIdx.x] + __shfl_sync(0xFF << threadIdx.x / 8 % 4 * 8, x, 0, 8);
    }
    extern "C" __global__ void k(double* out) {
      const int i = threadIdx.x;
      out[i] = factors[i % 3] * middle[i % 2] + functions[i % 2].function(i % 11);
      out[40 + i] = changed({3, 0.5, {10, 20, 30}}, i % 3).list[1];
      out[80 + i] = reversed(i * i);
      out[120 + i] = *(volatile int*)&calls;
    }""")
    kernel(1, 40, out := np.zeros((4, 40)), mode=mode)
    i, fibonacci = np.arange(40), np.array([0, 1, 1, 2, 3, 5, 8, 13, 21, 34, 55])
    first = np.array([1, 2.5, -4])[i % 3] * (7 + i % 2) + np.where(i % 2, fibonacci[i % 11], i % 11 * 2)
    expected = [first, 20 + (i % 3 == 1) * (3 + i), (39 - i) ** 2 + (i // 8 * 8) ** 2, 40 + 0 * i]
    np.testing.assert_array_equal(out, expected)


def test_all_the_dynamic_shared_memory_of_a_card(mode):
    kernel = Kernel("""extern "C" __global__ void k(int* out, int n) {
      extern __shared__ int words[];
      for (int i = threadIdx.x; i < n; i += blockDim.x) words[i] = i;
      __syncthreads();
      out[threadIdx.x] = words[n - 1 - threadIdx.x];
    }""")
    n, out = ptx.MOST_SHARED_BYTES // 4, np.zeros(96, np.int32)
    kernel(1, 96, out, n, shared_bytes=4 * n, mode=mode)
    assert out.tolist() == [*range(n - 1, n - 97, -1)]
    with pytest.raises(ValueError, match="the limit is 232448"):
        kernel(1, 96, out, n, shared_bytes=4 * n + 4)


def test_barriers_that_count_and_those_of_some_warps(mode):
    kernel = Kernel("""extern "C" __global__ void k(int* out) {
      __shared__ int made[32];
      const int i = threadIdx.x;
      out[i] = __syncthreads_count(i % 3) + 1000 * __syncthreads_and(i < 96);
      out[i] += 2000 * __syncthreads_or(i == 96);
      if (i >= 64) { made[i - 64] = i; asm volatile("bar.arrive 1, 64;" ::: "memory"); }
      if (i < 32) { asm volatile("bar.sync 1, 64;" ::: "memory"); out[96 + i] = made[i]; }
      __syncthreads();
    }""")
    kernel(1, 96, out := np.zeros(128, np.int32), mode=mode)
    assert out.tolist() == [1064] * 96 + [*range(64, 96)]


def test_printf(cpu_mode, capsys):
    kernel = Kernel(r"""extern "C" __global__ void k(float x) {
      if (threadIdx.x % 33 == 1)
        printf("%2d|%-5s|%6.2f|%e|%lld|%#x|%c|%*u|%%|%hd\n",
               threadIdx.x, "é", x, 0.5, -1ll << 40, 255, 'z', 3, 7, 65535);
    }""")
    kernel(1, 64, 3.14159, mode=cpu_mode)
    rest = "|é    |  3.14|5.000000e-01|-1099511627776|0xff|z|  7|%|-1\n"
    assert capsys.readouterr().out == f" 1{rest}34{rest}"


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("*y = tex1Dfetch<float>(*(cudaTextureObject_t*)y, 0);", r"textures, here the instruction `tex\.1d"),
        ('asm("max.xorsign.abs.f32 %0, %0, %0;" : "+f"(*y));', r"the instruction `max\.xorsign\.abs\.f32`"),
        ('asm volatile("barrier.cluster.arrive;");', r"the instruction `barrier\.cluster\.arrive`"),
        ("*(void**)y = malloc(8);", "a call of malloc"),
    ],
)
def test_what_is_missing_is_named_with_its_line(statement, message, cpu_mode):
    kernel = Kernel(f'extern "C" __global__ void k(float* y) {{\n{statement}\n}}')
    with pytest.raises(ptx.Unsupported, match=rf"k\.cu:2: the CPU cannot run {message}"):
        kernel(1, 32, np.zeros(2, "f"), mode=cpu_mode)


def test_host_functions_of_two_files_call_each_other_and_python():
    shared = "static int count = START; __noinline__ static int next() { return ++count; }"
    sources = [
        f"#define START 10\n{shared} int other(int); "
        + 'extern "C" int run(int x) { return next() + other(x); }',
        f'#define START 500\n{shared} extern "C" int ask(int); int other(int n) {{ return next()+ask(n); }}',
    ]

    def ask(arguments):
        result, x = (ctypes.c_int.from_address(arguments + offset) for offset in (0, 4))
        result.value = 7000 // x.value

    texts = [nvrtc.cached_ptx(text, "k.cu", [*OPTIONS, "-rdc=true"]).ptx for text in sources]
    program = ptx.Program(texts, {"ask": ask})

    def run(x):
        memory = ctypes.create_string_buffer(struct.pack("ii", 0, x))
        program.call("run", ctypes.addressof(memory), ptx.Regions([program.variables]))
        return struct.unpack_from("i", memory)[0]

    assert run(7) == 11 + 501 + 1000
    with pytest.raises(ZeroDivisionError):
        run(0)
    assert run(1) == 13 + 503 + 7000
