// Records a fault, and finds the memory that an address belongs to. The records come from state.py.
using Word = long long;
#define EXPORTED extern "C" __device__ __noinline__

// Calls the machine code of `int function(void*, void*)`. machine.py defines it.
extern "C" __device__ Word invoke(Word function, void* first, void* second);

__device__ inline Launch& launch_of(const Worker* worker) { return *(Launch*)worker->launch; }

struct Regions {
  const RegionList& list;
  __device__ explicit Regions(const Worker* worker) : list(*(const RegionList*)launch_of(worker).regions) {}
  __device__ const Region* begin() const { return (const Region*)list.first; }
  __device__ const Region* end() const { return begin() + list.count; }
};

// Always gives 0, which is no address. A worker's first fault stands, and Python writes its message.
EXPORTED Word fail(Worker* worker, Word fault, Word tag) {
  if (worker->fault) return 0;
  worker->fault = fault, worker->fault_tag = tag, worker->fault_thread = worker->thread;
  launch_of(worker).failed = Word(worker), launch_of(worker).stop = true;
  return 0;
}

__device__ Word fail_at(Worker* worker, Word fault, Word tag, Word address, Word size, Word lane = 0) {
  if (worker->fault) return 0;
  fail(worker, fault, tag);
  worker->fault_address = address, worker->fault_size = size, worker->fault_thread += lane;
  return 0;
}

__device__ inline bool holds(Word begin, Word end, Word address, Word size) {
  return address >= begin && address <= end - size;
}

// The writable one, where memory was passed twice.
__device__ const Region* region_of(const Worker* worker, Word address, Word size) {
  const Region* found = nullptr;
#pragma unroll 1
  for (const Region& region : Regions(worker))
    if (holds(region.begin, region.end, address, size) && (!found || region.writable > found->writable)) found = &region;
  return found;
}

__device__ inline bool in_stack(const Worker* worker, Word address, Word size) {
  return holds(worker->stack_begin, worker->stack_begin + launch_of(worker).stack_bytes, address, size);
}

// For an access that lies in no region. A read that is forgiven gets zeros.
__device__ Word stray(Worker* worker, Word address, Word size, Word tag, Word lane) {
  Launch& launch = launch_of(worker);
  if (tag & WRITES || !launch.forgives_reads) return fail_at(worker, OUT_OF_BOUNDS, tag, address, size, lane);
  if (!launch.stray_read) launch.stray_read = tag / 4 + 1;
  return Word(worker->zeros);
}

// The address to use, or 0 after a fault. `known` gets the range that it lies in, for the next time.
EXPORTED Word resolve(Worker* worker, Word address, Word size, Word tag, Word* known, Word lane) {
  const Launch& launch = launch_of(worker);
  if (address & (size - 1)) return fail_at(worker, MISALIGNED, tag, address, size, lane);
  Word begin = worker->shared, end = begin + launch.shared_bytes;
  if (!holds(begin, end, address, size)) begin = worker->frames, end = worker->stack_begin + launch.stack_bytes;
  if (!holds(begin, end, address, size)) begin = launch.arguments, end = begin + launch.argument_bytes;
  if (!holds(begin, end, address, size)) {
    const Region* region = region_of(worker, address, size);
    if (!region) return stray(worker, address, size, tag, lane);
    if (tag & WRITES && !region->writable) return fail_at(worker, CONSTANT, tag, address, size, lane);
    begin = region->begin, end = region->end;
  }
  known[0] = begin, known[1] = end;
  return address;
}

__device__ void forget_ranges(Worker* worker, Word count) {
  Word* ranges = (Word*)(worker + 1);
#pragma unroll 1
  for (Word index = 0; index < count * (RANGE_BYTES / 8); ++index) ranges[index] = 0;
}

// For a function that no source defines. Python may free memory meanwhile.
EXPORTED Word call_python(Worker* worker, Word function, Word arguments, Word tag) {
  if (worker->fault) return FAULTED;
  Word request[3] = {launch_of(worker).identity, function, arguments};
  if (invoke(launch_of(worker).callback, worker, request) != FINISHED) return fail(worker, IN_PYTHON, tag), FAULTED;
  forget_ranges(worker, FUNCTION_RANGES);
  return FINISHED;
}
