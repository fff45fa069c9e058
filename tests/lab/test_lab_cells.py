"""`%%cuda` cells, which share what they declare."""

import numpy as np
import pytest

from rtkernels import lab


class Notebook:
    def __init__(self, folder):
        # The GPU script collects this file without IPython.
        from IPython.core.interactiveshell import InteractiveShell

        self.shell = InteractiveShell(ipython_dir=str(folder), user_ns={})
        self.shell.extension_manager.load_extension("rtkernels.lab")

    def run(self, cell, line=""):
        self.shell.execution_count += 1
        self.shell.run_cell_magic("cuda", line, cell)

    def result(self, name="k"):
        self.shell.user_ns[name](out := np.zeros(1, np.float32), threads=1)
        return out[0]

    def value(self, expression, before="", line=""):
        self.run(f"{before}\n__global__ void k(float* out) {{ *out = {expression}; }}", line)
        return self.result()


@pytest.fixture
def notebook(tmp_path):
    return Notebook(tmp_path)


def test_a_cell_takes_macros_and_counts_lines_as_the_notebook_does(notebook):
    cell = "__global__ void k(float* out) {\n  *out = VALUE;\n}\n"
    notebook.run(cell, "VALUE=3")
    assert notebook.result() == 3
    with pytest.raises(lab.CompileError, match=r"line 3: .*\n +3 \| \*out = OTHER;"):
        notebook.run(cell.replace("VALUE", "OTHER"))


HELPERS = """
#include <array>
namespace standard = std;
#define HALF(x) \\
  ((x) / 2)
constexpr int ONE = 1, TWO = 2;
enum Side { left = 10, right };
typedef struct { float a; } Box;
template <class T, int N = 3> struct Many { T at[N]; };
struct More : Many<float> {};
__device__ Box operator+(Box p, Box q) { return {p.a + q.a}; }
namespace shapes { __device__ float area(float r) { return r * r; } }
using namespace shapes;
#ifdef FAST
__device__ float speed() {
#else
__device__ float speed(int = 0) {
#endif
  return 100;
}
"""


def test_every_kind_of_declaration_is_shared(notebook):
    notebook.run(HELPERS + "__global__ void other(float* out) { *out = ONE; }", "BY=1000")
    total = "HALF(8) + TWO + right + (Box{1} + Box{2}).a + sizeof(More) + area(3) + speed() + BY"
    assert notebook.value(f"{total} + sizeof(standard::array<char, 1>)") == 4 + 2 + 11 + 3 + 12 + 9 + 1100 + 1
    assert notebook.result("other") == 1


def test_an_edited_helper_reaches_its_callers(notebook, capsys):
    twice = "__device__ float twice(float x) { return 2 * x; }"
    notebook.run(twice)
    notebook.run("__device__ float more(float x) { return twice(x) + 1; }")
    assert notebook.value("more(3)") == 7
    notebook.run(twice)
    assert notebook.result() == 7 and not capsys.readouterr().out
    notebook.run("__device__ double twice(double x) { return 20 * x; }")
    assert notebook.result() == 61 and "Compiled again: k" in capsys.readouterr().out
    assert notebook.value("more(3)", before="__device__ float twice(float x) { return x; }") == 4


def test_a_broken_helper_changes_nothing_and_is_quoted_where_it_fails(notebook, capsys):
    notebook.run("__device__ float f(float x) { return x; }")
    assert notebook.value("f(3)") == 3
    with pytest.raises(lab.CompileError, match=r"line 2: .*typo"):
        notebook.run("__device__ float f(float x) { return typo; }")
    assert notebook.value("f(4)") == 4
    notebook.run("\ntemplate <class T> __device__ T f(T x) { return x.size; }")
    assert notebook.result() == 4
    assert f"cell{notebook.shell.execution_count}.cu, line 3: " in (said := capsys.readouterr().out)
    assert "Kept as before" in said and "3 | template <class T>" in said


def test_a_cell_that_stands_alone_is_unharmed_by_others(notebook):
    assert notebook.value("N + f()", before="#define N 4\n__device__ int f() { return 1; }") == 5
    assert notebook.value("g(2)", before="__device__ int g(int N) { return N; }") == 2
    assert notebook.value("N + f()", line="N=7") == 8


def test_templates_take_their_arguments_after_the_magic(notebook, capsys):
    cell = "template <class T, int A, int B> __global__ void k(T* out) { *out = A * B * C; }"
    notebook.run(cell, "C=2")
    assert "k" not in notebook.shell.user_ns and '"k<A, B>"' in capsys.readouterr().out
    notebook.run(cell, "k<3, 5> C=2")
    assert notebook.result() == 30
