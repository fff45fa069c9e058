"""What a GPU forgives is forgiven at speed, and reported by the checker. The rest is a fault in both."""

import signal
import threading

import numpy as np
import pytest
from ptx_kernels import Kernel

from rtkernels.runtime import ptx
from rtkernels.runtime.ptx import KernelFault


def kernel_of(body, parameters="int* out"):
    """The body begins on line 2."""
    return Kernel(f'extern "C" __global__ void k({parameters}) {{ const int i = threadIdx.x;\n{body}\n}}')


I = np.arange(128)  # noqa: E741
FORGIVEN = {
    "a warp that sums in step": (
        """__shared__ volatile int s[128]; s[i] = i; __syncthreads();
        if (i < 32) for (int step = 32; step; step /= 2) s[i] += s[i + step];
        __syncthreads(); out[i] = s[0];""",
        np.full(128, I[:64].sum()),
    ),
    "a result that is read late and overwritten soon": (
        """__shared__ int s[128]; int last = 0;
        for (int turn = 0; turn < out[128]; ++turn) {
          s[i] = last + i + 1; __syncthreads(); last = s[0];
        } out[i] = last;""",
        np.full(128, 5),
    ),
    "a scan with one barrier a step": (
        """__shared__ int s[128]; s[i] = 1; __syncthreads();
        for (int step = 1; step < 128; step *= 2) { if (i >= step) s[i] += s[i - step]; __syncthreads(); }
        out[i] = s[i];""",
        I + 1,
    ),
    "no barrier at all": ("__shared__ int s[128]; s[i] = i; out[i] = s[127 - i];", 127 - I),
    "a shift within each warp": (
        "out[i] = i; __syncthreads(); if (i % 32) out[i] = out[i - 1];",
        I - (I % 32 > 0),
    ),
}


@pytest.mark.parametrize("name", FORGIVEN)
def test_a_race_that_gpus_forgive(name):
    kernel, out = kernel_of(FORGIVEN[name][0]), np.full(129, 5, np.int32)
    kernel(1, 128, out)
    np.testing.assert_array_equal(out[:128], FORGIVEN[name][1])
    with pytest.raises(KernelFault, match="barrier"):
        kernel(1, 128, out, mode="checked")


def test_a_race_names_both_lines():
    kernel = kernel_of("out[i] = i;\nout[64 + i] = out[i ^ 32];")
    with pytest.raises(
        KernelFault, match=r"k at k\.cu:2: race on array 0: this write and a read at k\.cu:3 by thread 0"
    ):
        kernel(1, 64, np.zeros(128, np.int32), mode="checked")


@pytest.mark.parametrize(("partner", "races"), [(15, False), (16, True)])
def test_a_barrier_among_some_lanes_orders_only_those(partner, races):
    kernel = kernel_of(
        "out[i] = i; __syncwarp(0xFFFF << i / 16 * 16); out[32 + i] = out[i ^ n];", "int* out, int n"
    )
    out = np.zeros(64, np.int32)
    if races:
        with pytest.raises(KernelFault, match="race"):
            kernel(1, 32, out, partner, mode="checked")
    else:
        kernel(1, 32, out, partner, mode="checked")
        assert out[32:].tolist() == (I[:32] ^ partner).tolist()


def test_lanes_that_wait_for_each_other(mode):
    lock = kernel_of(
        "while (atomicCAS(out, 0, 1)); atomicExch(out + 1, atomicAdd(out + 1, 0) + 1); atomicExch(out, 0);"
    )
    lock(3, 64, out := np.zeros(2, np.int32), mode=mode, threads=2)
    assert out.tolist() == [0, 192]
    called = Kernel("""__device__ __noinline__ void take(int* lock) { while (atomicExch(lock, 1)); }
      extern "C" __global__ void k(int* out) { take(out), atomicAdd(out + 1, 1), atomicExch(out, 0); }""")
    called(1, 64, out, mode=mode)
    assert out.tolist() == [0, 256]
    relay = kernel_of("while (atomicAdd(out, 0) != 39 - i); out[1 + i] = atomicAdd(out, 1);")
    relay(1, 40, out := np.zeros(41, np.int32), mode=mode)
    assert out.tolist() == [*range(40, -1, -1)]
    apart = kernel_of("""
      if (i % 2) asm volatile("shfl.sync.bfly.b32 %0, %1, 1, 31, -1;" : "=r"(out[i]) : "r"(i));
      else asm volatile("shfl.sync.bfly.b32 %0, %1, 1, 31, -1; " : "=r"(out[i]) : "r"(-i));""")
    apart(1, 32, out := np.zeros(32, np.int32), mode=mode)
    assert out.tolist() == [-(i ^ 1) if i % 2 else i ^ 1 for i in range(32)]


FAULTS = {
    "out[i + n] = 1;": "out-of-bounds write of 4 bytes at byte 256 of array 0, which has 256",
    "out[i * i * n] = 1;": "out-of-bounds write",
    "out[i] = out[i - n];": "out-of-bounds read of 4 bytes at byte -4",
    "atomicAdd(out + 64 * n, 1);": "out-of-bounds write",
    "out[0] = *(int*)(long long)(4 * n);": "out-of-bounds read of 4 bytes at address 0x4",
    "out[(long long)n << 61 | i] = 1;": "out-of-bounds write",
    "if (i < 8) ((int4*)(out + n))[i] = {};": "misaligned write: the address is 4 past a multiple of 16",
    "__shared__ int s[64]; s[i + n] = i; __syncthreads(); out[i] = s[i];": "byte 256 of shared memory `s`",
    "int own[8] = {}; own[n << 20] = 1; out[i] = own[i % 8];": "out-of-bounds write",
    "if (i == 40 * n) __trap();": r"trap \(block 0,0,0, thread (32|40),0,0\)",
    "assert(i != 40 * n);": r"the assertion `i != 40 \* n` failed \(block 0,0,0, thread 40,0,0\)",
    'if (i < 16 * n) __syncwarp(); else asm volatile("bar.sync 0;");': "deadlock: a warp operation",
    'asm volatile("bar.sync %0, 64;" :: "r"(i / 32 * n));': "deadlock: a barrier",
    'printf("%s", (char*)out + (n << 30));': "out-of-bounds read of a string",
}


@pytest.mark.parametrize("body", FAULTS)
def test_a_fault_names_its_line_and_changes_no_other_memory(body, cpu_mode):
    memory = np.zeros(3 * 64, np.int32)
    with pytest.raises(KernelFault, match=rf"^k at k\.cu:2: .*{FAULTS[body]}"):
        kernel_of(body, "int* out, int n")(1, 64, memory[64:128], 1, mode=cpu_mode)
    assert not memory[:64].any() and not memory[128:].any()


def test_memory_that_is_const_is_not_written(cpu_mode):
    (fixed := np.zeros(64, np.int32)).flags.writeable = False
    with pytest.raises(KernelFault, match="write to array 0, which is const"):
        kernel_of("out[i] += 1;")(1, 64, fixed, mode=cpu_mode)


def test_the_checker_finds_overruns_that_stay_inside_the_threads_own_memory():
    for body in (
        "__shared__ int a[32], b[32]; a[i + n] = b[i] = i; __syncthreads(); out[i] = a[i] + b[31 - i];",
        "int own[8] = {}; own[7 + n] = 1; out[i] = own[i % 8];",
    ):
        with pytest.raises(KernelFault, match="out-of-bounds write"):
            kernel_of(body, "int* out, int n")(1, 32, np.zeros(32, np.int32), 1, mode="checked")


def test_a_stray_read_can_be_forgiven(cpu_mode):
    kernel, out = kernel_of("out[i] = in[i + 1];", "const int* in, int* out"), np.zeros(64, np.int32)
    where = kernel(1, 64, np.ones(128, np.int32)[:64], out, mode=cpu_mode, forgive_reads=True)
    assert where == " at k.cu:2" and out.tolist() == [1] * 63 + [0]


def test_the_checker_tells_which_lines_ran():
    checks, kernel = ptx.Checks(), kernel_of("if (n)\natomicAdd(out, 1);\nout[1 + i] = 2;", "int* out, int n")
    kernel(1, 1, np.zeros(2, np.int32), 0, checks=checks)
    assert not checks.lines["k.cu", 3] and checks.lines["k.cu", 4]


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_stops_an_endless_kernel_on_any_worker(threads):
    kernel = kernel_of("if (blockIdx.x == n) while (true) out[i] += clock();", "int* out, int n")
    kernel(2, 32, out := np.zeros(32, np.int32), -1, threads=threads)
    outer = signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupt_once_it_runs():
        while not out.any():
            pass
        signal.raise_signal(signal.SIGINT)

    (interrupter := threading.Thread(target=interrupt_once_it_runs)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            kernel(2, 32, out, 1, threads=threads)
        with pytest.raises(KeyboardInterrupt):  # Python's own handler is back
            signal.raise_signal(signal.SIGINT)
    finally:
        interrupter.join()
        signal.signal(signal.SIGINT, outer)


def test_a_fault_stops_the_workers_that_wait_for_it():
    kernel = kernel_of("if (blockIdx.x == 0) out[1] = 1; else while (!*(volatile int*)out);")
    with pytest.raises(KernelFault, match="out-of-bounds"):
        kernel(8, 32, np.zeros(1, np.int32), threads=2)
