// Runs a grid on one host thread: one block at a time, one fiber per CUDA thread.
// A fiber runs until it must wait for its warp or block. memory_checks.h watches what it touches.
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "interface.h"

namespace {

constexpr size_t STACK_BYTES = 256 << 10, GUARD_BYTES = 64 << 10;
constexpr unsigned long long ABSENT_LANE = 0x7FF8DEAD7FC0DEADull;  // NaN as float and as double

enum class State { ready, at_block_barrier, at_warp_exchange, at_active_mask, finished };

struct Fiber {
  jmp_buf resume;
  char* stack = nullptr;
  bool started = false;
  State state;
  ThreadPlace place;
  unsigned mask;
  unsigned long long word;
  bool orders_memory;
  void* waiting_in;  // the kernel code that made it wait
};

struct Warp {
  unsigned long long words[32];
  unsigned synced_at;
};

Fiber fibers[1024];
Warp warps[32];
jmp_buf scheduler;
void (*run_thread)(void**);
void** arguments;
int running, thread_count, block_votes;
unsigned block_serial;  // counts from 1
unsigned now, block_synced_at;  // a clock that ticks at every barrier
char message[512];
uintptr_t fault_address, library_base, library_end;
volatile bool in_fiber;

[[noreturn]] void fault(void* code, const char* format, ...) {
  va_list values;
  va_start(values, format);
  const int length = std::min(vsnprintf(message, 400, format, values), 399);
  va_end(values);
  const ThreadPlace& at = fibers[running].place;
  snprintf(message + length, sizeof message - length, " (block %u,%u,%u, thread %u,%u,%u)", at.block.x,
           at.block.y, at.block.z, at.thread.x, at.thread.y, at.thread.z);
  fault_address = uintptr_t(code);
  _longjmp(scheduler, 1);
}

}  // namespace

#include "counts.h"
#include "memory_checks.h"
#include "guards.h"

namespace {

// ucontext only gives a fiber its stack: it makes a system call per switch, and _longjmp does not.
void wait(State state, void* code) {
  fibers[running].state = state;
  fibers[running].waiting_in = code;
  if (!_setjmp(fibers[running].resume)) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (;;) {
    run_thread(arguments);
    wait(State::finished, nullptr);
  }
}

void resume(int thread) {
  running = thread;
  Fiber& fiber = fibers[thread];
  if (_setjmp(scheduler)) {
    in_fiber = false;
    return;
  }
  in_fiber = true;
  if (fiber.started) _longjmp(fiber.resume, 1);
  if (!fiber.stack) {
    void* memory = mmap(nullptr, GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) fault(nullptr, "the host has no memory for a thread's stack");
    mprotect(memory, GUARD_BYTES, PROT_NONE);
    fiber.stack = static_cast<char*>(memory) + GUARD_BYTES;
  }
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber.stack, .ss_size = STACK_BYTES};
  makecontext(&context, fiber_main, 0);
  fiber.started = true;
  setcontext(&context);
}

// Lets go every set of lanes whose members have all arrived or exited.
bool release_lanes(int warp) {
  Fiber* lanes = fibers + warp * 32;
  const int count = std::min(32, thread_count - warp * 32);
  for (int first = 0; first < count; ++first) {
    if (lanes[first].state != State::at_warp_exchange) continue;
    const unsigned mask = lanes[first].mask;
    auto arrived = [&](int lane) {
      return lane < count && lanes[lane].state == State::at_warp_exchange && lanes[lane].mask == mask;
    };
    bool complete = true;
    for (int lane = 0; lane < count; ++lane)
      complete &= !(mask >> lane & 1) || arrived(lane) || lanes[lane].state == State::finished;
    if (!complete) continue;
    if (lanes[first].orders_memory) warps[warp].synced_at = ++now;
    for (int lane = 0; lane < 32; ++lane) {
      warps[warp].words[lane] = arrived(lane) ? lanes[lane].word : ABSENT_LANE;
      if (arrived(lane)) lanes[lane].state = State::ready;
    }
    return true;
  }
  return false;
}

// Once nothing else in the warp can move, lets go the lanes at the earliest `__activemask()` in the source,
// so that those in a branch or loop catch up with the rest. A GPU may split them further.
bool converge(int warp) {
  Fiber* lanes = fibers + warp * 32;
  const int count = std::min(32, thread_count - warp * 32);
  unsigned long long site = ~0ull;
  unsigned active = 0;
  for (int lane = 0; lane < count; ++lane) {
    if (lanes[lane].state != State::at_active_mask || lanes[lane].word > site) continue;
    active = (lanes[lane].word == site ? active : 0) | 1u << lane;
    site = lanes[lane].word;
  }
  for (int lane = 0; lane < count; ++lane)
    if (active >> lane & 1) lanes[lane].mask = active, lanes[lane].state = State::ready;
  return active;
}

std::vector<size_t> in_order(size_t count, int order, std::mt19937& random) {
  std::vector<size_t> items(count);
  std::iota(items.begin(), items.end(), 0);
  if (order == 1) std::reverse(items.begin(), items.end());
  if (order > 1) std::shuffle(items.begin(), items.end(), random);
  return items;
}

// Each warp runs as far ahead of the others as it can, which is what exposes a missing barrier.
void run_block(int order, std::mt19937& random) {
  const auto warp_order = in_order((thread_count + 31) / 32, order, random);
  const auto lane_order = in_order(32, order, random);
  for (;;) {
    block_synced_at = ++now;
    for (size_t warp : warp_order) do {
        for (size_t lane : lane_order) {
          const int thread = warp * 32 + lane;
          if (thread < thread_count && fibers[thread].state == State::ready) resume(thread);
          if (*message) return;
        }
        if (counts) count_requests();
      } while (release_lanes(warp) || converge(warp));
    int waiting = 0;
    block_votes = 0;
    for (running = 0; running < thread_count; ++running) {
      Fiber& fiber = fibers[running];
      if (fiber.state == State::at_warp_exchange) {
        if (_setjmp(scheduler)) return;
        fault(fiber.waiting_in, "deadlock: a warp operation waits for lanes that are at another barrier");
      }
      if (fiber.state != State::at_block_barrier) continue;
      ++waiting;
      block_votes += fiber.word;
      fiber.state = State::ready;
    }
    if (!waiting) return;
  }
}

dim3 unflatten(size_t index, dim3 size) {
  return {unsigned(index % size.x), unsigned(index / size.x % size.y), unsigned(index / size.x / size.y)};
}

}  // namespace

extern "C" {

const ThreadPlace* emulator_place() { return &fibers[running].place; }

int emulator_block_barrier(int vote) {
  fibers[running].word = vote;
  wait(State::at_block_barrier, __builtin_return_address(0));
  return block_votes;
}

const unsigned long long* emulator_warp_exchange(unsigned mask, unsigned long long word, bool orders_memory) {
  Fiber& fiber = fibers[running];
  if (!(mask >> running % 32 & 1)) fault(__builtin_return_address(0), "a warp operation's mask omits the caller");
  fiber.mask = mask, fiber.word = word, fiber.orders_memory = orders_memory;
  wait(State::at_warp_exchange, __builtin_return_address(0));
  return warps[running / 32].words;
}

unsigned emulator_active_lanes(int site) {
  fibers[running].word = site;
  wait(State::at_active_mask, __builtin_return_address(0));
  return fibers[running].mask;
}

size_t fault_offset() { return fault_address ? fault_address - 1 - library_base : 0; }

// Returns the first fault, or an empty string.
const char* emulate(void (*thread_main)(void**), void** values, const dim3* grid, const dim3* block,
                    const Buffer* buffers, int buffer_count, int shared_bytes, int order, int patience_milliseconds) {
  run_thread = thread_main, arguments = values;
  thread_count = block->x * block->y * block->z;
  *message = 0, fault_address = 0, block_serial = 0, now = 0;
  for (Warp& warp : warps) warp.synced_at = 0;
  watch(buffers, buffer_count, shared_bytes);
  const Guards guards(patience_milliseconds);
  std::mt19937 random(order);
  for (size_t index : in_order(size_t(grid->x) * grid->y * grid->z, order, random)) {
    ++block_serial;
    for (int thread = 0; thread < thread_count; ++thread) {
      fibers[thread].state = State::ready;
      fibers[thread].place = {unflatten(thread, *block), unflatten(index, *grid), *block, *grid};
    }
    run_block(order, random);
    if (interrupted) strcpy(message, "interrupted");
    if (*message) break;
  }
  if (*message)
    for (Fiber& fiber : fibers) fiber.started = false;  // abandon them mid-kernel
  stop_watching();
  return message;
}
}
