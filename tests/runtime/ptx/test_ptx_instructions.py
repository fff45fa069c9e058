"""Each instruction on seeded operands and edge cases, against Python's integers, fractions and NumPy."""

import math
import operator
import re
from fractions import Fraction
from functools import reduce

import numpy as np
import pytest
from ptx_kernels import Kernel

COUNT = 256
FORMATS = {
    "f16": (16, 10),
    "bf16": (16, 7),
    "f32": (32, 23),
    "f64": (64, 52),
}  # bits, and those of the fraction


def size(kind):
    return int(re.search(r"\d+", kind)[0])


def run(cases, mode):
    """`cases` are (instruction, result's type, [(type, operand's bits), ...]). Gives the results' bits."""
    lines, operands = [], []
    for row, (instruction, result, sources) in enumerate(cases):
        holders = [
            {16: ("short", "h"), 32: ("int", "r"), 64: ("long long", "l")}[max(size(kind), 16)]
            for kind in [result, *(kind for kind, _ in sources)]
        ]
        inputs = ", ".join(
            f'"{letter}"(({c_type})in[{len(operands) + n} * {COUNT} + i])'
            for n, (c_type, letter) in enumerate(holders[1:])
        )
        text = (
            instruction
            if "%" in instruction
            else f"{instruction} {', '.join(f'%{n}' for n in range(len(holders)))};"
        )
        lines.append(
            f'{{ {holders[0][0]} r; asm("{{ {text} }}" : "={holders[0][1]}"(r) : {inputs});'
            f"out[{row * COUNT} + i] = r; }}"
        )
        operands += [[bits % 2**64 for bits in column] for _, column in sources]
    head = 'extern "C" __global__ void k(const long long* in, long long* out) { int i = threadIdx.x;\n'
    out = np.zeros((len(cases), COUNT), np.uint64)
    Kernel(head + "\n".join(lines) + "}")(1, COUNT, np.array(operands, np.uint64), out, mode=mode)
    return [
        [bits % 2 ** size(case[1]) for bits in row] for case, row in zip(cases, out.tolist(), strict=True)
    ]


def integers(kind, seed):
    """Signed or not, as the type is. "n32" are small: counts of bits."""
    random, bits = np.random.default_rng(seed), size(kind)
    if kind[0] == "n":
        return random.choice([*range(70), 255, 256, 300], COUNT).tolist()
    edges = [0, 1, 2, -1, -2, 2 ** (bits - 1), 2 ** (bits - 1) - 1]
    drawn = random.integers(0, 2**64, COUNT, np.uint64).tolist()
    values = [
        edges[n % 7] if n % 3 == 0 else (n >> 64 - bits + n % 61 % bits) * (-1) ** (n >> 7 & 1) for n in drawn
    ]
    half = 2 ** (bits - 1) * (kind[0] == "s")
    return [(value + half) % 2**bits - half for value in values]


def clip(x, low, high):
    return min(max(x, low), high)


def quotient(a, b):
    return int(Fraction(a, b)) if b else None


def field(a, start, length, bits, signed):
    start, length = start & 255, length & 255
    sign = signed and length and a >> min(start + length - 1, bits - 1) & 1
    return sum((a >> start + n & 1 if n < length and start + n < bits else sign) << n for n in range(bits))


def inserted(a, b, start, length, bits):
    start, length = start & 255, length & 255
    return sum((a >> n - start if start <= n < start + length else b >> n) % 2 << n for n in range(bits))


def nth_bit(mask, base, offset):
    base, offset = base % 32, offset - 35
    places = [
        n
        for n in (range(base, 32) if offset > 0 else range(base, -1 if offset else base - 1, -1))
        if mask >> n & 1
    ]
    return places[max(abs(offset), 1) - 1] if max(abs(offset), 1) <= len(places) else -1


def permuted(a, b, selectors):
    chosen = [((a | b << 32) >> 8 * (selectors >> 4 * n & 7) & 255, selectors >> 4 * n & 8) for n in range(4)]
    return sum((255 * (byte >> 7) if sign else byte) << 8 * n for n, (byte, sign) in enumerate(chosen))


def parts(x, bits, signed):
    return np.array([x % 2**32], np.uint32).view(f"{'i' if signed else 'u'}{bits // 8}").tolist()


def for_type(t):
    """(instruction, result's type, sources' types, function). None stands for an unspecified result."""
    bits, signed, b, wide = size(t), t[0] == "s", f"b{size(t)}", f"{t[0]}{2 * size(t)}"
    yield from [(f"{name}.{t}", t, [t, t], function) for name, function in {
        "add": operator.add, "sub": operator.sub, "mul.lo": operator.mul, "min": min, "max": max,
        "mul.hi": lambda x, y: x * y >> bits,
    }.items()]  # fmt: skip
    for name, function in {"div": quotient, "rem": lambda x, y: x - y * quotient(x, y)}.items():
        text = f".reg .{b} odd; or.{b} odd, %2, 1; {name}.{t} %0, %1, odd;"
        yield text, t, [t, t], lambda x, y, function=function: function(x, y | 1)
    yield f"mad.hi.{t}", t, [t, t, t], lambda x, y, z: (x * y >> bits) + z
    yield f"sad.{t}", t, [t, t, t], lambda x, y, z: abs(x - y) + z
    yield f"shr.{t}", t, [t, "n32"], operator.rshift
    yield f"set.lt.u32.{t}", "u32", [t, t], lambda x, y: -(x < y)
    yield f"slct.{t}.s32", t, [t, t, "s32"], lambda x, y, z: x if z >= 0 else y
    if bits < 64:
        yield f"mad.wide.{t}", wide, [t, t, wide], lambda x, y, z: x * y + z
    if bits > 16:
        yield f"bfe.{t}", t, [t, "n32", "n32"], lambda x, y, z: field(x, y, z, bits, signed)
        yield f"bfind.{t}", "u32", [t], lambda x: x.bit_length() - 1 if x >= 0 else (~x).bit_length() - 1
    if bits > 16 and not signed:
        yield f"bfi.{b}", t, [t, t, "n32", "n32"], lambda *x: inserted(*x, bits)
        yield f"popc.{b}", "u32", [t], int.bit_count
        yield f"clz.{b}", "u32", [t], lambda x: bits - x.bit_length()
        yield f"brev.{b}", t, [t], lambda x: int(f"{x:0{bits}b}"[::-1], 2)
    if signed:
        yield f"abs.{t}", t, [t], abs
        yield f"shl.{b}", t, [t, "n32"], operator.lshift
    for target in ("s8", "u16", "s32", "u32", "s64", "u64"):
        low, end = -(2 ** (size(target) - 1)) * (target[0] == "s"), 2 ** (size(target) - (target[0] == "s"))
        yield f"cvt.{target}.{t}", target, [t], int
        if end < 2 ** (bits - signed) or low > -(2 ** (bits - 1)) * signed:
            yield f"cvt.sat.{target}.{t}", target, [t], lambda x, low=low, end=end: clip(x, low, end - 1)


S, U, N = "s32", "u32", "n32"
WORDS = [
    ("add.sat.s32", S, [S, S], lambda a, b: clip(a + b, -(2**31), 2**31 - 1)),
    ("mul24.hi.u32", U, [U, U], lambda a, b: a % 2**24 * (b % 2**24) >> 16),
    ("mad24.lo.u32", U, [U, U, U], lambda a, b, c: a % 2**24 * (b % 2**24) + c),
    ("add.cc.u32 %0, %1, %2; addc.u32 %0, %3, 0;", U, [U, U, U], lambda a, b, c: c + (a + b >> 32)),
    ("sub.cc.u32 %0, %1, %2; subc.u32 %0, %3, 0;", U, [U, U, U], lambda a, b, c: c - (a < b)),
    ("mad.lo.cc.u32 %0, %1, %2, %3; madc.hi.u32 %0, %1, %2, 0;", U, [U, U, U],
     lambda a, b, c: a * b + c >> 32),
    ("lop3.b32 %0, %1, %2, %3, 0xCA;", U, [U, U, U], lambda a, b, c: a & b | ~a & c),
    ("cnot.b32", U, [U], operator.not_),
    ("shf.l.wrap.b32", U, [U, U, N], lambda a, b, n: (a | b << 32) << n % 32 >> 32),
    ("shf.r.clamp.b32", U, [U, U, N], lambda a, b, n: (a | b << 32) >> min(n, 32)),
    ("bfind.shiftamt.u32", U, [U], lambda a: 32 - a.bit_length() if a else -1),
    ("bmsk.clamp.b32", U, [N, N], lambda a, b: 2 ** min(b, 32) - 1 << min(a, 32)),
    ("szext.wrap.s32", S, [S, N], lambda a, n: field(a, 0, n % 32, 32, True)),
    (".reg .b32 b, n; and.b32 b, %2, 31; sub.s32 n, %3, 35; fns.b32 %0, %1, b, n;", U, [U, N, N], nth_bit),
    ("prmt.b32", U, [U, U, U], permuted),
    ("dp4a.s32.u32", S, [S, U, S], lambda a, b, c: c + int(np.dot(parts(a, 8, True), parts(b, 8, False)))),
    ("dp2a.hi.u32.s32", S, [U, S, S],
     lambda a, b, c: c + int(np.dot(parts(a, 16, False), parts(b, 8, True)[2:]))),
    (".reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, l};", U, [U], lambda a: a >> 16 | a << 16),
    (".reg .pred p, q; setp.hi.u32 p|q, %1, %2; setp.eq.or.u32 p, %3, 0, !q; selp.u32 %0, 7, 9, p;",
     U, [U, U, U], lambda a, b, c: 7 if a > b or not c else 9),
]  # fmt: skip


@pytest.mark.parametrize("kind", ["s16", "u16", "s32", "u32", "s64", "u64", "words"])
def test_integers(kind, mode):
    table = WORDS if kind == "words" else [*for_type(kind)]
    cases = [
        (text, result, [(t, integers(t, n)) for n, t in enumerate(kinds)]) for text, result, kinds, _ in table
    ]
    for (text, result, sources), (*_, function), found in zip(cases, table, run(cases, mode), strict=True):
        rows = [*zip(*(column for _, column in sources), strict=True)]
        assert [*zip(rows, found, strict=True)] == [
            (row, function(*row) % 2 ** size(result)) for row in rows
        ], text


def floats(kind, seed, normal=False):
    """Bits. They are near each other in size, so that sums cancel and round, with edge cases among them."""
    (bits, fraction), random = FORMATS[kind], np.random.default_rng(seed)
    infinity, one = 2 ** (bits - 1) - 2**fraction, (2 ** (bits - fraction - 2) - 1) << fraction
    edges = [0, one, one + 1, infinity, infinity + 2 ** (fraction - 1), infinity - 1, one - 2**fraction]
    edges += [] if normal else [1, 2**fraction - 1, 2**fraction, 5]
    drawn = random.integers(0, 2**64, COUNT, np.uint64).tolist()
    sizes = [
        edges[n % 101 % len(edges)]
        if n % 4 == 0
        else one + (n >> 8) % 2 ** (fraction + 4) - 2 ** (fraction + 3)
        for n in drawn
    ]
    return [(x & ~15 if n % 5 == 0 else x) | (n >> 63) << bits - 1 for x, n in zip(sizes, drawn, strict=True)]


def value(bits, kind):
    if kind not in FORMATS:
        return bits
    word = np.array(bits << 16, "u4") if kind == "bf16" else np.array(bits, f"u{size(kind) // 8}")
    return float(word.view(f"f{word.itemsize}"))


def rounded(exact, kind, direction):
    """The float to which a fraction rounds."""
    bits, fraction = FORMATS[kind]
    top = 2 ** (bits - fraction - 2) - 1
    exponent = abs(exact).numerator.bit_length() - exact.denominator.bit_length()
    step = Fraction(2) ** (max(exponent - (abs(exact) < Fraction(2) ** exponent), 1 - top) - fraction)
    result = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[direction](
        exact / step
    ) * step
    largest = (2 - Fraction(1, 2**fraction)) * 2**top
    if abs(result) > largest:
        result = math.inf if direction in ("rn", "rp" if exact > 0 else "rm") else largest
    return float(abs(result)) * (1 if exact > 0 else -1)


def exactly(function, kind, direction):
    """Where the result is not a finite, nonzero fraction, IEEE's rules for doubles hold in every type."""

    def result(*operands):
        with np.errstate(all="ignore"):
            plain = float(function(*map(np.float64, operands)))
        if not all(map(math.isfinite, operands)) or (function is operator.truediv and not operands[1]):
            return (
                plain
                if not math.isnan(plain) or len(operands) < 3 or not math.isfinite(operands[0] + operands[1])
                else operands[2]
            )
        if exact := function(*map(Fraction, operands)):
            return rounded(exact, kind, direction)
        if direction != "rm" or function in (operator.mul, operator.truediv):
            return plain
        return -function(*(x if n == 1 and len(operands) == 3 else -x for n, x in enumerate(operands)))

    return result


def root(x, kind, direction):
    if not 0 < x < math.inf:
        return math.nan if x < 0 else x
    square = int(Fraction(x) * 4**700)
    return rounded(
        Fraction(2 * math.isqrt(square) + (math.isqrt(square) ** 2 != square), 2**701), kind, direction
    )


def fused(a, b, c):
    return a * b + c


def extreme(function, *operands):
    numbers = [x for x in operands if not math.isnan(x)]
    return function(numbers, key=lambda x: (x, math.copysign(1, x)), default=math.nan)


def assert_floats(table, mode, normal=False):
    def column(kind, seed):
        return floats(kind, seed, normal) if kind in FORMATS else integers(kind, seed)

    cases = [
        (text, result, [(t, column(t, n)) for n, t in enumerate(kinds)]) for text, result, kinds, _ in table
    ]
    for (text, result, sources), (*_, function), found in zip(cases, table, run(cases, mode), strict=True):
        rows = [*zip(*([value(bits, kind) for bits in each] for kind, each in sources), strict=True)]
        expected = [
            function(*row) if result in FORMATS else function(*row) % 2 ** size(result) for row in rows
        ]
        wrong = [
            x
            for x in zip(rows, [value(bits, result) for bits in found], expected, strict=True)
            if repr(x[1]) != repr(x[2])
        ]
        assert not wrong, text


@pytest.mark.parametrize("kind", FORMATS)
def test_arithmetic_rounds_once_in_each_direction(kind, mode):
    functions = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "fma": fused}
    table = [
        (f"{name}.{kind}", kind, [kind] * 2, lambda *x, f=f: extreme(f, *x))
        for name, f in (("min", min), ("max", max))
    ]
    for direction in ("rn", "rz", "rm", "rp") if size(kind) > 16 else ("rn",):
        for name, function in (
            functions | {"div": operator.truediv} if size(kind) > 16 else functions
        ).items():
            sources = [kind] * (3 if name == "fma" else 2)
            table.append((f"{name}.{direction}.{kind}", kind, sources, exactly(function, kind, direction)))
        if size(kind) > 16:
            divide = exactly(operator.truediv, kind, direction)
            table.append((f"rcp.{direction}.{kind}", kind, [kind], lambda x, divide=divide: divide(1.0, x)))
            table.append(
                (f"sqrt.{direction}.{kind}", kind, [kind], lambda x, way=direction: root(x, kind, way))
            )
    assert_floats(table, mode)


def whole(x, function, target, source):
    bits, signed = size(target), target[0] == "s"
    if math.isnan(x):
        return 2 ** (bits - 1) if source == "f64" or bits == 64 else 0
    return clip(function(clip(x, -1e30, 1e30)), -(2 ** (bits - 1)) * signed, 2 ** (bits - signed) - 1)


@pytest.mark.parametrize("kind", FORMATS)
def test_conversions(kind, mode):
    table = []
    for direction, function in {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}.items():
        for source in ["s32", "u32", "s64", "u64", *(wider for wider in FORMATS if size(wider) > size(kind))]:

            def convert(x, direction=direction):
                return rounded(Fraction(x), kind, direction) if x and math.isfinite(x) else float(x)

            table.append((f"cvt.{direction}.{kind}.{source}", kind, [source], convert))
        for target in ("s16", "s32", "u32", "s64", "u64"):
            text = f"cvt.{direction}i.{target}.{kind}"
            table.append(
                (text, target, [kind], lambda x, f=function, target=target: whole(x, f, target, kind))
            )
    assert_floats(table, mode)


def flush(x):
    return math.copysign(0, x) if abs(x) < 2.0**-126 else x


def test_modifiers_and_comparisons(mode):
    product, one, two = exactly(operator.mul, "f32", "rn"), ["f32"], ["f32"] * 2
    tested = ".reg .pred p; testp.{}.f32 p, %1; selp.u32 %0, 1, 0, p;"
    table = [
        ("mul.ftz.f32", "f32", two, lambda a, b: flush(product(flush(a), flush(b)))),
        ("mul.sat.f32", "f32", two, lambda a, b: min(product(a, b), 1.0) if product(a, b) > 0 else 0.0),
        ("max.NaN.f32", "f32", two, lambda *x: math.nan if any(map(math.isnan, x)) else extreme(max, *x)),
        *[
            (
                f".reg .f32 t; cvt.sat.f32.f32 t, %1; fma.{way}.f32 %0, t, 0f437C0000, 0f4B400001;",
                "f32",
                one,
                lambda x, way=way: exactly(fused, "f32", way)(
                    min(x, 1.0) if x > 0 else 0.0, 252.0, 12582913.0
                ),
            )
            for way in ("rm", "rp")
        ],
        ("copysign.f32", "f32", two, lambda a, b: math.copysign(b, a)),
        ("cvt.rmi.f32.f32", "f32", one, lambda x: float(np.floor(x))),
        ("cvt.f32.f16", "f32", ["f16"], float),
        ("cvt.f64.f32", "f64", one, float),
        ("set.ltu.u32.f32", "u32", two, lambda a, b: -(not a >= b)),
        ("set.ne.f32.f32", "f32", two, lambda a, b: float(a < b or a > b)),
        ("set.eq.ftz.u32.f32", "u32", two, lambda a, b: -(flush(a) == flush(b))),
        ("set.nan.f16.f16", "f16", ["f16"] * 2, lambda *x: float(any(map(math.isnan, x)))),
        (tested.format("subnormal"), "u32", one, lambda x: int(0 < abs(x) < 2.0**-126)),
        (tested.format("finite"), "u32", one, lambda x: int(math.isfinite(x))),
    ]
    assert_floats(table, mode)


def test_approximations_keep_the_manuals_bounds(mode):
    random = np.random.default_rng(0)
    specials = [0, -0.0, np.inf, -np.inf, np.nan]
    angles, sizes = random.uniform(-np.pi, np.pi, COUNT - 5), 2 ** random.uniform(-140, 127, COUNT - 5)
    table = {  # operands, the function, and the relative and absolute error allowed
        "ex2": (random.uniform(-150, 130, COUNT - 5), np.exp2, 2**-22, 2**-148),
        "lg2": (sizes, np.log2, 2**-22, 2**-22),
        "sin": (angles, np.sin, 0, 2**-20.5),
        "cos": (angles, np.cos, 0, 2**-20.5),
        "tanh": (angles**3 / 5, np.tanh, 2**-11, 0),
        "rsqrt": (sizes, lambda x: 1 / np.sqrt(x), 2**-22.9, 0),
    }
    operands = [np.array([*row[0], *specials], np.float32) for row in table.values()]
    cases = [
        (f"{name}.approx.f32", "f32", [("f32", x.view("u4").tolist())])
        for name, x in zip(table, operands, strict=True)
    ]
    for (name, (_, function, *bounds)), x, found in zip(
        table.items(), operands, run(cases, mode), strict=True
    ):
        with np.errstate(all="ignore"):
            expected = function(x.astype(float))
            expected = np.where(np.isinf(expected.astype("f4")), expected * np.inf, expected)
        np.testing.assert_allclose(np.array(found, "u4").view("f4"), expected, *bounds, err_msg=name)


@pytest.mark.parametrize(("c_type", "dtype", "tolerance"), [("float", "f4", 5e-7), ("double", "f8", 1e-15)])
def test_the_math_library(c_type, dtype, tolerance, mode):
    from scipy import special

    functions = {
        name: getattr(np, name)
        for name in ["exp", "expm1", "log", "log1p", "sin", "cos", "tan", "tanh", "cbrt", "sinh"]
    }
    functions |= {"atan": np.arctan, "erf": special.erf, "erfc": special.erfc, "tgamma": special.gamma}
    calls = [f"{name}(x)" for name in functions] + [
        "pow(x, x - 3)",
        "fmod(1000 * x, x + 1)",
        "sin(x * 1048576)",
    ]
    stores = "".join(f"out[{n * COUNT} + threadIdx.x] = {call};" for n, call in enumerate(calls))
    kernel = Kernel(
        f'extern "C" __global__ void k(const {c_type}* in, {c_type}* out) '
        f"{{ auto x = in[threadIdx.x]; {stores} }}"
    )
    x, out = np.random.default_rng(0).integers(1, 5000, COUNT) / 1024, np.zeros((len(calls), COUNT), dtype)
    kernel(1, COUNT, x.astype(dtype), out, mode=mode)
    expected = [
        *(f(x) for f in functions.values()),
        x ** (x - 3),
        np.fmod(1000 * x, x + 1),
        np.sin(x * 2**20),
    ]
    np.testing.assert_allclose(out, expected, rtol=4 * tolerance)


ATOMICS = {
    "add.u32": operator.add, "min.s32": min, "max.u64": max, "and.b32": operator.and_, "or.b64": operator.or_,
    "xor.b32": operator.xor,
}  # fmt: skip


@pytest.mark.parametrize("name", ATOMICS)
def test_atomics_from_all_workers(name, mode):
    kind = name[-3:].replace("b", "u")
    c_type, letter = ("int", "r") if size(kind) == 32 else ("long long", "l")
    kernel = Kernel(f"""extern "C" __global__ void k(const {c_type}* in, {c_type}* out) {{
      asm volatile("red.global.{name} [%0], %1;"
                   :: "l"(out + threadIdx.x % 64 * 4099), "{letter}"(in[threadIdx.x]));
    }}""")
    values, dtype = integers(kind, 0), f"{kind[0].replace('s', 'i')}{size(kind) // 8}"
    out = np.full(64 * 4099, 77, dtype)
    kernel(301, COUNT, np.array(values, dtype), out, mode=mode, threads=4)
    expected = [reduce(ATOMICS[name], values[n::64] * 301, 77) % 2 ** size(kind) for n in range(64)]
    assert [x % 2 ** size(kind) for x in out[::4099].tolist()] == expected


def test_lanes_that_add_to_one_place(mode):
    kernel = Kernel("""extern "C" __global__ void k(float* sum, int* count, int* tickets) {
      if (threadIdx.x % 3) atomicAdd(sum, threadIdx.x), atomicAdd(count, 1);
      tickets[atomicAdd(count + 1, 1)] = 1;
    }""")
    total, count, tickets = np.zeros(1, "f"), np.zeros(2, "i"), np.zeros(9 * 50, "i")
    kernel(9, 50, total, count, tickets, mode=mode, threads=2)
    assert total.item() == 9 * sum(i for i in range(50) if i % 3)
    assert count.tolist() == [9 * 33, 9 * 50] and tickets.all()
