"""Random programs whose lanes part and meet again, against the same programs run by Python."""

import random

import numpy as np
import pytest
from ptx_kernels import Kernel

SIZE, WORD = 4096, 2**32 - 1
VARIABLES = ["a", "b", "c", "d"]
SHAPES = (64, 1), (16, 4), (8, 8), (5, 9)


class Program:
    """Each piece is written twice: as CUDA, and as Python in which every value is cut to 32 bits."""

    def __init__(self, seed):
        self.random, self.counters = random.Random(seed), []

    def value(self, depth=2):
        pick = self.random.choice
        if not depth or self.random.random() < 0.2:
            name = pick(
                [*VARIABLES, *self.counters * 2, "x", "y", "i", "i", "n", "block", f"{pick(range(70))}u"]
            )
            return name, name.rstrip("u")
        (left, in_python), (right, other) = self.value(depth - 1), self.value(depth - 1)
        kind, number = pick(range(7)), pick([1, 2, 3, 4, 5, 8, 16, 31, 32, 33])
        if kind < 3:
            operator = pick("++-*&|^")
            return f"({left} {operator} {right})", f"(({in_python} {operator} {other}) & WORD)"
        if kind < 5:
            operator = pick(["+", "-", "*", "&", "|", "^", "%", "/", ">>", "<<"])
            number = number % 7 if operator in ("<<", ">>") else number
            return (
                f"({left} {operator} {number}u)",
                f"(({in_python} {operator.replace('/', '//')} {number}) & WORD)",
            )
        if kind == 5:
            return f"in[{left} % {SIZE}u]", f"source[{in_python} % SIZE]"
        index = f"{pick(['i', 'x', 'y', 'block'])} * {number % 6} + {pick([*self.counters, 'n'])}"
        return f"in[int({index})]", f"source[{index}]"

    def condition(self):
        (left, in_python), limit = self.value(), self.random.choice([1, 3, 16, 32, 40])
        if self.random.random() < 0.5:
            return f"{left} % 5u < {limit % 4}u", f"{in_python} % 5 < {limit % 4}"
        return f"{left} < {limit}u", f"{in_python} < {limit}"

    def statements(self, depth):
        cuda, python = [], []

        def add(in_cuda, in_python, body=None):
            cuda.append(f"{in_cuda} {{ {body[0]} }}" if body else in_cuda)
            python.extend([in_python, *(f" {line}" for line in (body[1] if body else ()))])

        for _ in range(self.random.randint(2, 3)):
            kind, (value, in_python) = self.random.choice(range(9 if depth else 5)), self.value()
            if kind < 3:
                name = self.random.choice(VARIABLES)
                add(f"{name} += {value};", f"{name} = ({name} + {in_python}) & WORD")
            elif kind == 3:
                row = self.random.choice(range(4))
                add(
                    f"out[{row} * count + i] += {value};",
                    f"out[{row}][i] = (out[{row}][i] + {in_python}) & WORD",
                )
            elif kind == 4:
                test, in_python = self.condition()
                jump = self.random.choice(["break", "continue"] * 3 * bool(self.counters) + ["return"])
                add(f"if ({test}) {jump};", f"if {in_python}: {jump}")
            elif kind < 7:
                test, in_python = self.condition()
                add(f"if ({test})", f"if {in_python}:", self.statements(depth - 1))
                if kind == 6:
                    add("else", "else:", self.statements(depth - 1))
            else:
                self.counters.append(k := f"k{depth}")
                start = self.random.choice(["0", "x % 3"])
                head = f"for (unsigned {k} = {start}, end = {value} % 7; {k} < end; ++{k})"
                add(head, f"for {k} in range({start}, {in_python} % 7):", self.statements(depth - 1))
                self.counters.pop()
        return "\n".join(cuda), python


@pytest.mark.parametrize("seed", range(16))
def test_a_random_program(seed, mode):
    cuda, python = Program(seed).statements(3)
    kernel = Kernel(f"""extern "C" __global__ void k(const unsigned* in, unsigned* out,
                                                     unsigned n, int count) {{
      const unsigned x = threadIdx.x, y = threadIdx.y, block = blockIdx.x;
      const unsigned i = (block * blockDim.y + y) * blockDim.x + x;
      unsigned a = 0, b = n, c = i, d = in[i];
      {cuda}
      out[i] ^= a, out[count + i] ^= b, out[2 * count + i] ^= c, out[3 * count + i] ^= d;
    }}""")
    lines = [
        "a, b, c, d = 0, n, i, source[i]",
        *python,
        "for row, last in zip(out, (a, b, c, d)): row[i] ^= last",
    ]
    scope = {"WORD": WORD, "SIZE": SIZE}
    exec("\n ".join(["def thread(source, out, n, x, y, block, i):", *lines]), scope)
    source, shape = np.random.default_rng(seed).integers(0, 64, SIZE, np.uint32), SHAPES[seed % len(SHAPES)]
    count = 3 * shape[0] * shape[1]
    expected = [[0] * count for _ in range(4)]
    for i, (block, y, x) in enumerate(np.ndindex(3, *shape[::-1])):
        scope["thread"](source.tolist(), expected, 7, x, y, block, i)
    kernel(3, shape, source, out := np.zeros((4, count), np.uint32), 7, count, mode=mode)
    assert out.tolist() == expected, cuda


def test_a_loop_with_two_entries_and_a_table_of_branches(mode):
    kernel = Kernel(r"""extern "C" __global__ void k(int* out) {
      int turns = threadIdx.x, total = 0;
      asm volatile("{ .reg .pred odd, more; .reg .b32 bit;\n"
                   "and.b32 bit, %1, 1; ways: .branchtargets first, second; brx.idx bit, ways;\n"
                   "first: add.s32 %0, %0, 100;\n"
                   "second: add.s32 %0, %0, 1; sub.s32 %1, %1, 2; setp.gt.s32 more, %1, 0; @more bra first; }"
                   : "+r"(total), "+r"(turns));
      out[threadIdx.x] = total;
    }""")
    kernel(1, 32, out := np.zeros(32, np.int32), mode=mode)
    turns = np.maximum((np.arange(32) + 1) // 2, 1)
    assert out.tolist() == (101 * turns - 100 * (np.arange(32) % 2)).tolist()


@pytest.mark.parametrize("kind", ["int", "unsigned"])
def test_an_index_whose_idle_lanes_wrap_around(kind, mode):
    kernel = Kernel(f"""extern "C" __global__ void k(const int* in, long long* out, {kind} back) {{
      const {kind} i = threadIdx.x - back;
      out[threadIdx.x] = threadIdx.x >= back ? in[i] : (long long)i;
    }}""")
    kernel(1, 64, np.arange(100, 164, dtype=np.int32), out := np.zeros(64, np.int64), 5, mode=mode)
    assert out.tolist() == [i % 2**32 if kind == "unsigned" else i for i in range(-5, 0)] + [*range(100, 159)]
