"""Sources, flags, the cache, and what is said when an extension does not compile."""

import re
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from rtkernels.cpp_extension import load, load_inline
from rtkernels.cpp_extension.loading import compile_recipe, load_recipe
from rtkernels.cpp_extension.recipe import Recipe, flags_of
from rtkernels.runtime.errors import CompileError, Unsupported

MAIN = """#include <torch/extension.h>
#include <number.h>
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("number", [] { return NUMBER * T; }); }"""


def test_load_inline(place):
    cuda = """
    __global__ void square_kernel(const float* x, float* y) { y[threadIdx.x] = __powf(x[threadIdx.x], 2); }
    at::Tensor square(at::Tensor x) {
      auto y = torch::empty_like(x);
      square_kernel<<<1, x.numel()>>>(x.data_ptr<float>(), y.data_ptr<float>());
      return y;
    }"""
    described = {"square": 'The "square".\nOf x.'}
    extension = load_inline(
        "inline_one",
        "at::Tensor square(at::Tensor);",
        cuda,
        functions=described,
        extra_cuda_cflags=["--use_fast_math"],
    )
    x = torch.rand(9, device=place) + 1
    torch.testing.assert_close(extension.square(x), x * x)
    assert extension.square.__doc__.endswith(described["square"]) and sys.modules["inline_one"] is extension


def test_the_cache_follows_content_and_not_place(tmp_path, capsys):
    def number(folder):
        options = {"extra_cflags": ["-O3 -D T=2"], "extra_include_paths": [folder / "include"]}
        return load("numbered", folder / "main.cpp", verbose=True, **options).number()

    (tmp_path / "first one/include").mkdir(parents=True)
    (tmp_path / "first one/main.cpp").write_bytes(b"\xef\xbb\xbf" + f"{MAIN} // {tmp_path}".encode())
    (tmp_path / "first one/include/number.h").write_bytes(
        b"// \xd6\xd0\xce\xc4\r\n#define NUMBER \\\r\n 3\r\n"
    )
    assert number(tmp_path / "first one") == 6 and "compiled main.cpp" in capsys.readouterr().out
    shutil.move(tmp_path / "first one", tmp_path / "moved")
    assert number(tmp_path / "moved") == 6 and not capsys.readouterr().out
    (tmp_path / "moved/include/number.h").write_text("#define NUMBER 4")
    assert number(tmp_path / "moved") == 8


def test_flags():
    given = [
        "-DA",
        "-D",
        "B=2",
        "'-DC=\"a b\"'",
        "-U__CUDA_NO_HALF_OPERATORS__",
        "-Ihere",
        "-O3",
        "--fmad=false",
    ]
    flags = flags_of(
        Recipe("a.b", [], cuda_cflags=[*given, "-std=c++14", "-gencode", "arch=compute_70"]), True
    )
    assert flags.macros.items() >= {"A": "1", "B": "2", "C": '"a b"', "TORCH_EXTENSION_NAME": "b"}.items()
    assert "__CUDA_NO_HALF_OPERATORS__" not in flags.macros and "__CUDA_NO_HALF2_OPERATORS__" in flags.macros
    assert (flags.include_paths, flags.options) == (["here"], ["--std=c++17", "--fmad=false"])


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("void f(at::Tensor x) { x.unsafeGetTensorImpl(); }", "at::Tensor::unsafeGetTensorImpl"),
        ("torch::optim::Adam layer;", "torch::optim::Adam"),
        ("#include <opencv2/core.hpp>", "opencv2/core.hpp"),
    ],
)
def test_what_we_lack_is_one_error(line, name):
    with pytest.raises(Unsupported, match=rf"^main.cpp:2: `{name}` is not among") as caught:
        load_inline("lacking", ["", line])
    assert str(caught.value).count("error") == 1


def test_a_mistake_is_the_compilers_message_on_the_users_line(tmp_path):
    (tmp_path / "a.cu").write_text('#include "a.h"')
    (tmp_path / "a.h").write_text("void f(int n) {\n  float row[n];\n  row[0] = nn;\n}")
    with pytest.raises(CompileError, match=re.escape(f'{tmp_path / "a.h"}(3): error: identifier "nn"')):
        load("mistaken", [tmp_path / "a.cu"])


def test_an_undefined_function_is_found_at_once_unless_the_recipe_is_partial():
    source = 'namespace a { int g(); }\nint f() { return a::g(); }\nPYBIND11_MODULE(x, m) { m.def("f", f); }'
    with pytest.raises(CompileError, match=r"a.cpp:2: undefined symbol. No source of whole defines a::g$"):
        load_recipe(Recipe("whole", ["a.cpp"], texts={"a.cpp": source}))
    partial = load_recipe(Recipe("part.whole", ["a.cpp"], texts={"a.cpp": source}, partial=True))
    with pytest.raises(Unsupported, match="no source defines"):
        partial.f()


@pytest.mark.parametrize(
    ("sources", "error"), [([], ValueError), (["a.sycl"], ValueError), (["no.cu"], OSError)]
)
def test_wrong_sources(sources, error):
    with pytest.raises(error):
        compile_recipe(Recipe("wrong", sources))


def test_an_operator_of_mmcv_with_its_registry(place):
    """Its CUDA is registered in one file for all operators, of which only this one is defined here."""
    csrc = Path(find_spec("mmcv").origin).parent / "ops" / "csrc"
    files = "pybind.cpp", "gather_points.cpp", "cuda/cudabind.cpp", "cuda/gather_points_cuda.cu"
    flags, paths = ["-DMMCV_WITH_CUDA"], [str(csrc / "common"), str(csrc / "common" / "cuda")]
    sources = [str(csrc / "pytorch" / name) for name in files]
    mmcv = load_recipe(Recipe("one_of_mmcv", sources, flags, flags, paths, partial=True))
    points, index = torch.randn(2, 3, 9, device=place), torch.randint(9, (2, 4), device=place)
    mmcv.gather_points_forward(
        points, index.int(), out := points.new_empty(2, 3, 4), b=2, c=3, n=9, npoints=4
    )
    assert torch.equal(out, points.gather(2, index[:, None].expand(2, 3, 4)))
