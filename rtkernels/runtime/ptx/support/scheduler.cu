// Runs a grid's blocks on host threads. It is C++ that NVRTC compiles and our translator turns into machine
// code, as it does a kernel, but with no checks. So the package needs no other compiler.
//
// A unit is a warp in the lanes of vectors, or one thread. The kernel runs a unit until its next stop, and
// returns what it then waits for.
#include "faults.cuh"
#include "checker.cuh"
#include "counts.cuh"

constexpr Word NATIVE_STACK_BYTES = 384 << 10;  // which every system's threads have to spare
constexpr unsigned ABSENT_LANE = 0x7FF8DEADu;   // NaN as a float, and as the upper word of a double
constexpr int BARRIERS = 16;

// Order 0 ascends, 1 descends, and any other is a shuffle.
__device__ inline Word in_order(Word index, Word count, Word order) {
  if (!order) return index;
  return order == 1 ? count - 1 - index : (index * (2147483647 % count) + order * 40503) % count;
}

class Block {
  Worker* const worker;
  const Launch& launch;
  const Word width, unit_bytes, order;
  const int threads, units;
  int alive, paused;
  unsigned last_pause, waited_at;  // the latter has a bit for each barrier
  struct Barrier { int arrived, wanted, votes; } barriers[BARRIERS];

  __device__ Unit& unit(int index) const { return *(Unit*)(worker->units + index * unit_bytes); }

  __device__ void arrive(const Unit& own) {
    Barrier& barrier = barriers[own.barrier];
    if (!(waited_at >> own.barrier & 1)) barrier.arrived = barrier.votes = 0;
    waited_at |= 1 << own.barrier;
    barrier.arrived += 1, barrier.wanted = own.members, barrier.votes += own.votes;
  }

  // Runs the unit if it is ready. False after a fault.
  __device__ bool advance(int index) {
    Unit& own = unit(index);
    if (own.state != READY) return true;
    worker->thread = index * width;
    Word state;
    do {
      state = invoke(launch.entry, worker, &own);
      if (state == AT_BARRIER || state == PASSING_BARRIER) arrive(own);
    } while (state == PASSING_BARRIER);
    own.state = state;
    alive -= state == FINISHED, paused += state == PAUSED;
    return state != FAULTED && !worker->fault;
  }

  __device__ static bool exchanges(const Unit& own) { return own.state == AT_EXCHANGE || own.state == AT_WARP_BARRIER; }

  // Lets one set of lanes go whose members have all arrived or finished, and gives them each other's words.
  __device__ __noinline__ bool release_lanes(int first, int count) {
    unsigned waiting = 0, gone = count < 32 ? ~0u << count : 0;
#pragma unroll 1
    for (int lane = 0; lane < count; ++lane)
      waiting |= exchanges(unit(first + lane)) << lane, gone |= (unit(first + lane).state == FINISHED) << lane;
    while (waiting) {
      const Unit& leader = unit(first + __ffs(waiting) - 1);
      unsigned arrived = 0;
      for (unsigned left = waiting; left; left &= left - 1)
        if (unit(first + __ffs(left) - 1).members == leader.members) arrived |= left & -left;
      waiting &= ~arrived;
      if (leader.members & ~(arrived | gone)) continue;
      if (leader.state == AT_WARP_BARRIER && launch.clocks) note_warp_barrier(worker, first / 32, arrived);
      const int words = leader.words;
#pragma unroll 1
      for (int lane = 0; lane < 32; ++lane) {
        const bool present = arrived >> lane & 1;
        Unit& own = unit(first + (present ? lane : 0));
#pragma unroll 1
        for (int word = 0; word < words; ++word) worker->received[32 * word + lane] = present ? own.offered[word] : ABSENT_LANE;
        if (present) own.state = READY, own.members = arrived;
      }
      return true;
    }
    return false;
  }

  // Once nothing else in the warp can move, lets go the lanes at the earliest `__activemask()`, so that those
  // in a branch or loop catch up with the rest. A GPU may split them further.
  __device__ __noinline__ bool converge(int first, int count) {
    Word earliest = 1ll << 62;
    unsigned active = 0;
#pragma unroll 1
    for (int lane = 0; lane < count; ++lane) {
      const Unit& own = unit(first + lane);
      if (own.state != AT_ACTIVE_MASK || own.resume > earliest) continue;
      active = (own.resume == earliest ? active : 0) | 1u << lane, earliest = own.resume;
    }
    for (unsigned left = active; left; left &= left - 1) {
      Unit& own = unit(first + __ffs(left) - 1);
      own.state = READY, own.members = active;
    }
    return active;
  }

  // Each warp runs as far ahead of the others as it can, which is what exposes a missing barrier.
  __device__ bool advance_all() {
    const int warps = (threads + 31) / 32;
#pragma unroll 1
    for (int turn = 0; turn < warps; ++turn) {
      const int warp = in_order(turn, warps, order);
      if (width > 1) {
        if (!advance(warp)) return false;
        continue;
      }
      const int count = min(32, threads - 32 * warp);
      do {
#pragma unroll 1
        for (int lane = 0; lane < count; ++lane)
          if (!advance(32 * warp + in_order(lane, count, order))) return false;
      } while (alive && (release_lanes(32 * warp, count) || converge(32 * warp, count)));
    }
    return true;
  }

  // Takes the pauses in the order of the code, round and round, so that no unit gets a whole turn ahead.
  __device__ void release_next_pause() {
    unsigned nearest = ~0u;
#pragma unroll 1
    for (int index = 0; index < units; ++index)
      if (unit(index).state == PAUSED) nearest = min(nearest, unsigned(unit(index).resume) - last_pause - 1);
    last_pause += nearest + 1;
#pragma unroll 1
    for (int index = 0; index < units; ++index)
      if (unit(index).state == PAUSED && unit(index).resume == last_pause) unit(index).state = READY, --paused;
  }

  __device__ bool release_barriers() {
    const unsigned before = waited_at;
    for (unsigned left = before; left; left &= left - 1) {
      const int number = __ffs(left) - 1;
      const Barrier barrier = barriers[number];
      if (barrier.arrived < alive && (!barrier.wanted || barrier.arrived * width < barrier.wanted)) continue;
      waited_at &= ~(1u << number);
      worker->synced_at = ++worker->now;
#pragma unroll 1
      for (int index = 0; index < units; ++index) {
        Unit& own = unit(index);
        if (own.state == AT_BARRIER && own.barrier == number) own.state = READY, own.votes = barrier.votes;
      }
    }
    return waited_at != before;
  }

  __device__ bool deadlock() {
    int stuck = 0;
#pragma unroll 1
    for (int index = 0; index < units; ++index)
      if (unit(stuck).state == FINISHED || (exchanges(unit(index)) && !exchanges(unit(stuck)))) stuck = index;
    worker->thread = stuck * width;
    return fail(worker, exchanges(unit(stuck)) ? WARP_DEADLOCK : BARRIER_DEADLOCK, 4 * unit(stuck).site);
  }

 public:
  __device__ explicit Block(Worker* worker)
      : worker(worker), launch(launch_of(worker)), width(launch.width), unit_bytes(launch.unit_bytes),
        order(launch.order), threads(launch.block_x * launch.block_y * launch.block_z),
        units((threads + width - 1) / width) {}

  // False after a fault.
  __device__ bool run() {
#pragma unroll 1
    for (int index = 0; index < units; ++index) {
      const int left = threads - index * width;
      unit(index).state = READY, unit(index).resume = 0, unit(index).active = left >= 32 ? ~0u : ~(~0u << left);
    }
    alive = units, paused = last_pause = waited_at = 0;
    worker->serial += 1, worker->synced_at = ++worker->now, worker->patience = launch.patience;
    while (advance_all()) {
      if (!alive) return true;
      const bool released = release_barriers();
      if (paused) release_next_pause();
      else if (!released) return deadlock();
    }
    return false;
  }
};

__device__ inline Word whole_lines(Word bytes) { return (bytes + 127) / 128 * 128; }

// Lays out the worker's memory, as run.py has measured it.
__device__ Worker* prepare(Launch* launch, Word number, Word native_stack) {
  Worker* worker = (Worker*)(launch->workspace + number * launch->worker_bytes);
  const Word threads = launch->block_x * launch->block_y * launch->block_z;
  worker->launch = Word(launch);
  worker->shared = Word(worker) + launch->shared_offset;
  worker->frames = worker->shared + whole_lines(launch->shared_bytes + 1);
  worker->stack = worker->stack_begin = worker->frames + whole_lines(threads * launch->frame_stride);
  worker->units = worker->stack_begin + launch->stack_bytes + 128;
  worker->native_limit = native_stack - NATIVE_STACK_BYTES;
  worker->fault = worker->thread = worker->block_x = worker->block_y = worker->block_z = worker->serial = worker->now = 0;
  for (unsigned& zero : worker->zeros) zero = 0;
  forget_ranges(worker, launch->ranges);
  int thread = 0;
#pragma unroll 1
  for (int z = 0; z < launch->block_z; ++z)
#pragma unroll 1
    for (int y = 0; y < launch->block_y; ++y)
#pragma unroll 1
      for (int x = 0, row = launch->block_x; x < row; ++x, ++thread)
        worker->thread_x[thread] = x, worker->thread_y[thread] = y, worker->thread_z[thread] = z;
  return worker;
}

// Workers claim the blocks in runs, and in ascending order, so that a block may wait for an earlier one.
EXPORTED Word run_blocks(Launch* launch, Word number) {
  Worker* worker = prepare(launch, number, Word(&number));
  const Word blocks = launch->grid_x * launch->grid_y * launch->grid_z;
  const Word at_once = blocks / (32 * launch->workers) + 1;
  Block block(worker);
  for (;;) {
    const Word first = atomicAdd((unsigned long long*)&launch->next_block, at_once);
    if (first >= blocks) return 0;
#pragma unroll 1
    for (Word turn = first; turn < min(first + at_once, blocks); ++turn) {
      if (turn == first || launch->order || ++worker->block_x == launch->grid_x) {
        const Word index = in_order(turn, blocks, launch->order), row = index / launch->grid_x;
        worker->block_x = index % launch->grid_x, worker->block_y = row % launch->grid_y;
        worker->block_z = row / launch->grid_y;
      }
      if (*(volatile Word*)&launch->stop || !block.run()) return 0;
    }
  }
}

// One call of a function that is not a kernel, on the calling thread.
EXPORTED Word run_function(Launch* launch, Word) {
  return invoke(launch->entry, prepare(launch, 0, Word(&launch)), (void*)launch->arguments);
}

// For a shuffle whose lanes are not known until it runs. `lanes` gets the words that it names.
EXPORTED Word pick_words(const unsigned* words, unsigned* lanes) {
#pragma unroll
  for (int lane = 0; lane < 32; ++lane) lanes[lane] = words[lanes[lane]];
  return 0;
}
