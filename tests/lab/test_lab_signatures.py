"""A kernel's parameters are what the compiler takes them to be, however the source is written."""

import pickle

import numpy as np
import pytest
import torch

from rtkernels import lab

SQUARE = """__global__ void square(const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i] * x[i];
}
"""
HEAD = "const float* x, float* y, int n"
CONTINUED = "#define real \\\n  float\n" + SQUARE.replace("float", "real")
FORMS = {
    "a byte-order mark": "\ufeff#include <cmath>\n" + SQUARE,
    "CRLF": CONTINUED.replace("\n", "\r\n"),
    "comments": "// template <class T> __global__ void no(\n/* it's ( */"
    + SQUARE.replace("x,", "x /* ,) */,"),
    "static": "static " + SQUARE,
    "an extern block": f'extern "C" {{ {SQUARE} }}',
    "namespaces": f"namespace a::b {{ namespace {{ {SQUARE} }} }}",
    "attributes": SQUARE.replace("__global__ void", "void __global__ __launch_bounds__(256, (1))").replace(
        HEAD, "float const* __restrict__ const x, [[maybe_unused]] float y[], const int n = 3"
    ),
    "a prototype": "__global__ void square(const float*, float*, int);\n" + SQUARE,
    "a dead twin": f"#if 0\n{SQUARE.replace(HEAD, 'double* q')}#else\n{SQUARE}#endif",
    "#if among the parameters": SQUARE.replace(
        HEAD, "const float* x,\n#if __CUDA_ARCH__ < 100\nint old,\n#endif\nfloat* y, int n"
    ),
    "a header's macro": "#include <cfloat>\n#if FLT_DIG == 6\n" + SQUARE + "#endif",
    "a macro that makes it": "#define MAKE(name, T) "
    + SQUARE.replace("float", "T").replace("square", "squ##name").replace("\n", " ")
    + "\nMAKE(are, float)\n#undef MAKE",
    "a trait": "template <class T> struct Same { typedef T type; };\n"
    + SQUARE.replace("float", "Same<float>::type"),
    "its own int64_t": "typedef long long int64_t; typedef long long int32_t;\n" + SQUARE,
    "its own scalar_t": "typedef float scalar_t;\n" + SQUARE.replace("float", "scalar_t"),
    "a string": SQUARE.replace("int i =", 'if (n < 0) printf("__global__ void k( // \\" %d", n); int i ='),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_same_kernel_however_it_is_written(form):
    kernel, x, y = lab.Kernel(FORMS[form]), torch.arange(5.0), torch.zeros(5)
    assert repr(kernel) == "<Kernel square(x, y, n)>"
    kernel(x, y, 5)
    assert y.tolist() == [0, 1, 4, 9, 16]
    with pytest.raises(TypeError, match=r"argument x: .* expected an array of float32"):
        kernel(x.double(), y, 5)


@pytest.mark.parametrize(("macros", "dtype"), [({"BF": 1}, torch.bfloat16), ({}, torch.float16)])
def test_a_type_follows_ifdef(macros, dtype):
    types = "#ifdef BF\n#define T __nv_bfloat16\n#else\n#define T __half\n#endif\n"
    square = lab.Kernel(types + SQUARE.replace("float", "T"), macros=macros).function(
        y=lambda x: x.shape, n=3
    )
    assert square(torch.arange(3).to(dtype)).tolist() == [0, 1, 4]
    with pytest.raises(TypeError, match="expected an array of"):
        square(torch.ones(3, dtype=torch.float16 if macros else torch.bfloat16))


def test_constants_are_there_and_short_macros_harm_no_header():
    code = "__global__ void k(T* y, int64_t n) { y[0] = M_PI; y[1] = -INFINITY; y[2] = float(half(N + n)); }"
    y = np.zeros(3)
    lab.Kernel(code, macros={"T": "double", "N": 4, "a": 1, "Size": 2})(y, 1, threads=1)
    assert y.tolist() == [np.pi, -np.inf, 5]


def test_an_edit_of_an_included_file_is_seen(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, y = '#include "own.cuh"\n__global__ void k(float* y) { *y = value(); }', np.zeros(1, "f")
    for value in (1, 2):
        (tmp_path / "own.cuh").write_text(f"\ufeff__device__ int value() {{ return {value}; }}", "utf-8")
        lab.Kernel(code)(y, threads=1)
        assert y[0] == value


def test_values_of_every_size_arrive_whole():
    code = """enum Mode { low, high };
    __global__ void k(char a, float3 b, bool c, float4 d, short e, double2 f, uchar3 g, Mode h, dim3 i,
                      unsigned long long, double (*y)[3]) {
      double all[] = {double(a), b.x, b.z, double(c), d.w, double(e), f.y, double(g.z), double(h + i.z)};
      for (int j = 0; j < 9; ++j) y[j / 3][j % 3] = all[j];
    }"""
    kernel, y = lab.Kernel(code), np.zeros(9)
    given = [3, (1, 2, 4), True, (0, 0, 0, 5), -6, (0, 7.5), (0, 0, 200), 1, (0, 0, 8), 2**63]
    kernel(*given, y, threads=1)
    assert y.tolist() == [3, 1, 4, 1, 5, -6, 7.5, 200, 9]
    function = kernel.function(y=9, threads=1, blocks=1)
    assert function(*given).tolist() == y.tolist()
    with pytest.raises(ValueError, match="argument b: got 2 values; expected 3"):
        kernel(3, (1, 2), *given[2:], y)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_pointers_to_char_and_float3(dtype):
    code = "__global__ void k(char* y, const float3* p) { int i = threadIdx.x; y[i] = p[i].x + p[i].z; }"
    y = torch.zeros(2, dtype=dtype)
    lab.Kernel(code)(y, torch.arange(7.0)[1:].view(2, 3), threads=2)
    assert y.tolist() == [4, 10]


@pytest.mark.parametrize(
    ("header", "name"), [("cupy/complex.cuh", "complex<float>"), ("complex", "std::complex<float>")]
)
def test_complex_numbers(header, name):
    code = "__global__ void k(const C* x, C by, C* y) { y[threadIdx.x] = x[threadIdx.x] * by; }"
    kernel = lab.Kernel(f"#include <{header}>\n{code}", macros={"C": name})
    turn = kernel.function(y=2, threads=2, backward=lambda grad_y, by: grad_y * by.conjugate())
    x = torch.tensor([1 + 2j, 3j], requires_grad=True)
    torch.testing.assert_close(turn(x.conj(), 1j), x.conj() * 1j)
    gradients = [torch.autograd.grad(y.imag.sum(), x) for y in (turn(x, 2 + 1j), x * (2 + 1j))]
    torch.testing.assert_close(*gradients)
    y = torch.zeros(2, dtype=torch.complex64)
    kernel(x.conj(), 2, y, threads=2)
    assert y.tolist() == [2 - 4j, -6j]
    strided = np.zeros(4, np.complex64)
    kernel(x.detach().numpy()[::-1], 1, strided[::2], threads=2)
    assert strided.tolist() == [3j, 0, 1 + 2j, 0]


def test_pairs_take_complex_numbers():
    code = "__global__ void k(const float2* z, float2 by, float2* y) { *y = {z->x + by.x, z->y + by.y}; }"
    kernel, z = lab.Kernel(code), np.array([1 + 2j], np.complex64)
    assert kernel.function(y=2, threads=1, blocks=1)(torch.from_numpy(z), 1j).tolist() == [1, 3]
    kernel(z, 1j, z, threads=1)
    assert z[0] == 1 + 3j


ACCESSORS = """#include <torch/extension.h>
#include <cuda.h>
#include <cuda_runtime.h>
template <typename scalar_t> __global__ void transpose(
    const torch::PackedTensorAccessorBITS<scalar_t, 2, torch::RestrictPtrTraits> x,
    torch::PackedTensorAccessorBITS<scalar_t, 2> y, int64_t* seen) {
  for (int i = 0; i < x.size(0); ++i) for (int j = 0; j < x.size(1); ++j) y[j][i] = x[i][j];
  seen[0] = (int64_t)x.data(), seen[1] = x.stride(1);
}"""


@pytest.mark.parametrize("bits", ["32", "64"])
def test_an_accessor_has_sizes_and_strides_and_nothing_is_copied(bits):
    kernel, seen = lab.Kernel(ACCESSORS.replace("BITS", bits)), torch.zeros(2, dtype=torch.int64)
    x, y = torch.randn(4, 7, dtype=torch.float64)[1:, ::2], torch.zeros(4, 6, dtype=torch.float64)
    kernel(x, y[:, ::2], seen, blocks=1, threads=1)
    assert torch.equal(y[:, ::2], x.T) and not y[:, 1::2].any()
    assert seen.tolist() == [x.data_ptr(), 2]
    transpose = kernel.function(y=lambda x: x.shape[::-1], seen=2, blocks=1, threads=1)
    backwards = np.arange(6, dtype=np.int16).reshape(2, 3)[::-1]
    assert transpose(backwards)[0].tolist() == backwards.T.tolist()
    with pytest.raises(ValueError, match=r"argument x: got Array\(float32\[3\].* of rank 2"):
        transpose(torch.ones(3))


def test_32_bit_indices_refuse_a_huge_array():
    kernel = lab.Kernel("__global__ void k(const at::PackedTensorAccessor32<float, 1> x) {}")
    with pytest.raises(ValueError, match="use a PackedTensorAccessor64"):
        kernel(torch.ones(1).expand(2**31), blocks=1)


TEMPLATES = """
template <typename T, int N> __global__ void scale(const T* x, T* y) { *y = *x * T(N); }
template <> __global__ void scale<short, 5>(const short* x, short* y) { *y = -1; }
template <int N = 2, class T = double, class Sum = T> __global__ void fill(T* y) { *y = N + sizeof(Sum); }
template <class T, class I> __global__ void take(const T* x, const I* at, T* y) { *y = x[*at] + exp(*x); }
template <class T> __global__ void low_bit(T* x) { *x &= 1; }
__global__ void plain(scalar_t* y) { *y = 1; }
"""


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int32, torch.complex64]
)
def test_a_type_parameter_follows_the_arrays(dtype):
    scale = pickle.loads(pickle.dumps(lab.Kernel(TEMPLATES, "scale<5>"))).function(y=1, threads=1)
    y = scale(torch.tensor([3], dtype=dtype))
    assert (y.dtype, y.item()) == (dtype, 15)


def test_a_name_picks_template_arguments():
    def filled(name, dtype):
        lab.Kernel(TEMPLATES, name)(y := np.zeros(1, dtype), threads=1)
        return y[0]

    assert [filled("fill", "f"), filled("fill<3>", "d"), filled("fill<1, float, char>", "f")] == [6, 11, 2]
    assert filled("plain", "h") == 1
    assert lab.Kernel(TEMPLATES, "fill").function(y=1, threads=1)().dtype == np.float64
    assert lab.Kernel(TEMPLATES, "scale<5>").function(y=1, threads=1)(np.ones(1, "h")) == -1
    with pytest.raises(TypeError, match="expected an array of float64"):
        lab.Kernel(TEMPLATES, "scale<double, 2>")(np.ones(1, "f"), np.ones(1, "f"))
    assert ".f64" in lab.Kernel(TEMPLATES, "scale<5>").resources(80, torch.float64)["scale<5>"].ptx


def test_a_template_need_not_suit_float():
    lab.Kernel(TEMPLATES, "low_bit")(bits := np.array([7]), threads=1)
    assert bits[0] == 1
    with pytest.raises(lab.CompileError, match=r"^low_bit, with T as float64:\nkernel.cu, line 6"):
        lab.Kernel(TEMPLATES, "low_bit")(np.ones(1))
    x = torch.tensor([0.0, 2, 4], requires_grad=True)
    take = lab.Kernel(TEMPLATES, "take").function(y=1, threads=1, backward=lambda x: torch.ones_like(x))
    (y := take(x, torch.tensor([2]))).backward()
    assert (y.item(), x.grad.tolist()) == (5, [1, 1, 1])


@pytest.mark.parametrize(
    ("source", "name", "error", "message"),
    [
        (TEMPLATES, "scale", ValueError, 'no array decides its `int N`.*"scale<N>"'),
        (TEMPLATES, "low_bit<int, 2>", ValueError, "too many arguments"),
        (TEMPLATES, None, ValueError, "defines scale, fill, take, low_bit, plain; expected one"),
        (SQUARE + SQUARE.replace("float", "double"), "square", ValueError, "square is overloaded"),
        (
            "template <class T> __global__ void k(T* y) {\n*y = typo; }",
            None,
            lab.CompileError,
            "line 2: .*typo",
        ),
        ("__global__ void k(float* y {\n}", None, lab.CompileError, "line 1: "),
        ("struct P { int a; }; __global__ void k(P p) {}", None, TypeError, "cannot pass `P p`"),
        ("__global__ void k(float** rows) {}", None, TypeError, r"cannot pass `float\*\* rows`"),
    ],
    ids=range(8),
)
def test_what_cannot_be_launched_says_why(source, name, error, message):
    with pytest.raises(error, match=message):
        lab.Kernel(source, name)
