// Sees every access of a checked launch. Beyond what `resolve` finds, it finds races, reads of shared memory
// that the block never wrote, and overruns from one shared array or one thread's locals into the next.

struct Access { unsigned block, time, thread, tag; };  // block 0 means never
struct History { Access write, read; };

// For each two lanes of a warp, the latest time of the second that the first has heard of through a barrier.
struct WarpClock { unsigned heard[32][32]; };

__device__ inline WarpClock& clock_of(const Worker* worker, Word warp) {
  return ((WarpClock*)launch_of(worker).clocks)[warp];
}

__device__ void note_warp_barrier(Worker* worker, Word warp, unsigned members) {
  auto& heard = clock_of(worker, warp).heard;
  const unsigned now = ++worker->now;
#pragma unroll 1
  for (int other = 0; other < 32; ++other) {
    unsigned latest = members >> other & 1 ? now : 0;
    for (unsigned left = latest ? 0 : members; left; left &= left - 1) latest = max(latest, heard[__ffs(left) - 1][other]);
    for (unsigned left = members; left; left &= left - 1) heard[__ffs(left) - 1][other] = latest;
  }
}

__device__ inline bool concurrent(const Worker* worker, const Access& earlier, bool shared) {
  if (!earlier.block) return false;
  if (earlier.block != worker->serial) return !shared;
  const unsigned own = worker->thread;
  if (earlier.thread == own || earlier.time < worker->synced_at) return false;
  return earlier.thread / 32 != own / 32 || earlier.time >= clock_of(worker, own / 32).heard[own % 32][earlier.thread % 32];
}

__device__ Word check_races(Worker* worker, const Region& region, Word address, Word size, Word tag) {
  const int shift = __ffs(int(region.itemsize)) - 1;
  History* history = (History*)region.history + ((address - region.begin) >> shift);
  const History* last = (History*)region.history + ((address + size - 1 - region.begin) >> shift);
  const Access access = {unsigned(worker->serial), unsigned(worker->now), unsigned(worker->thread), unsigned(tag)};
  const bool writes = tag & WRITES;
  bool written = writes;
#pragma unroll 1
  for (; history <= last; ++history) {
    const bool after_write = concurrent(worker, history->write, region.shared);
    const bool after_read = concurrent(worker, history->read, region.shared);
    if (after_write || (writes && after_read)) {
      const Access& other = after_write ? history->write : history->read;
      worker->other_tag = other.tag, worker->other_thread = other.thread;
      return fail_at(worker, other.block == access.block ? RACE_IN_BLOCK : RACE_BETWEEN_BLOCKS, tag, address, size);
    }
    written |= history->write.block == access.block;
    if (tag & ATOMIC) continue;
    if (writes) history->write = access;
    else if (!after_read) history->read = access;
  }
  return region.shared && !written ? fail_at(worker, UNWRITTEN, tag, address, size) : address;
}

// As `resolve`, but it remembers nothing.
EXPORTED Word check(Worker* worker, Word address, Word size, Word tag, Word*, Word) {
  const Launch& launch = launch_of(worker);
  if (address & (size - 1)) return fail_at(worker, MISALIGNED, tag, address, size);
  const Word frame = worker->frames + worker->thread * launch.frame_stride;
  if (holds(frame, frame + launch.frame_bytes, address, size) || in_stack(worker, address, size)) return address;
  if (holds(launch.arguments, launch.arguments + launch.argument_bytes, address, size)) return address;
  const Region* region = region_of(worker, address, size);
  if (!region) return stray(worker, address, size, tag, 0);
  if (tag & WRITES && !region->writable) return fail_at(worker, CONSTANT, tag, address, size);
  return region->history ? check_races(worker, *region, address, size, tag) : address;
}
