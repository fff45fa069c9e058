// Answers the calls that g++'s sanitizers plant before each load and store. Part of scheduler.cpp.
// Finds overruns, misalignment, races, and reads of shared memory that the block never wrote.

struct Buffer {
  uintptr_t begin, end;
  int itemsize, writable;
  const char* name;
};

extern "C" {
alignas(128) char emulator_dynamic_shared[256 << 10];  // what `extern __shared__` names
}

namespace {

struct Access { unsigned block, time, thread; };  // block 0: never
struct History { Access write, read; };

struct Region : Buffer {
  bool shared;
  History* history;  // per item, in writable regions
  size_t items() const { return (end - begin) / itemsize; }
};

std::vector<Region> regions;

// The kernel library's zero-filled data is its shared memory; the rest of its image is constants.
int watch_library(dl_phdr_info* library, size_t, void*) {
  if (library->dlpi_addr != library_base) return 0;
  for (int index = 0; index < library->dlpi_phnum; ++index) {
    const auto& segment = library->dlpi_phdr[index];
    if (segment.p_type != PT_LOAD) continue;
    const uintptr_t begin = library_base + segment.p_vaddr, zeros = begin + segment.p_filesz;
    regions.push_back({{begin, zeros, 1, false, "constant memory"}});
    regions.push_back({{zeros, begin + segment.p_memsz, 1, true, "shared memory"}, true});
    library_end = begin + segment.p_memsz;
  }
  return 1;
}

void watch(const Buffer* buffers, int count, int shared_bytes) {
  for (int index = 0; index < count; ++index) regions.push_back({buffers[index]});
  // Memory passed twice counts as the writable argument.
  std::stable_partition(regions.begin(), regions.end(), [](const Region& r) { return r.writable; });
  const uintptr_t dynamic = uintptr_t(emulator_dynamic_shared);
  regions.push_back({{dynamic, dynamic + shared_bytes, 1, true, "dynamic shared memory"}, true});
  Dl_info library;
  dladdr(reinterpret_cast<void*>(run_thread), &library);
  library_base = uintptr_t(library.dli_fbase);
  dl_iterate_phdr(watch_library, nullptr);
  for (Region& region : regions)
    if (region.writable) region.history = static_cast<History*>(calloc(region.items() + 1, sizeof(History)));
}

void stop_watching() {
  for (Region& region : regions) free(region.history);
  regions.clear();
}

bool concurrent(const Access& earlier, bool shared) {
  if (!earlier.block) return false;
  if (earlier.block != block_serial) return !shared;
  if (earlier.thread == unsigned(running) || earlier.time < block_synced_at) return false;
  return earlier.thread / 32 != unsigned(running / 32) || earlier.time >= warps[running / 32].synced_at;
}

void check_races(Region& region, uintptr_t address, size_t size, bool writes, bool atomic, void* code) {
  const size_t first = (address - region.begin) / region.itemsize;
  const size_t last = (address + size - 1 - region.begin) / region.itemsize;
  const Access access = {block_serial, now, unsigned(running)};
  bool written = writes;
  for (size_t item = first; item <= last; ++item) {
    History& history = region.history[item];
    const bool after_write = concurrent(history.write, region.shared);
    const bool after_read = concurrent(history.read, region.shared);
    if (after_write || (writes && after_read)) {
      const Access& other = after_write ? history.write : history.read;
      fault(code, "race on %s: this %s and a %s by thread %u of %s block, with no barrier between", region.name,
            writes ? "write" : "read", after_write ? "write" : "read", other.thread,
            other.block == block_serial ? "the same" : "another");
    }
    written |= history.write.block == block_serial;
    if (atomic) continue;
    if (writes) history.write = access;
    else if (!after_read) history.read = access;
  }
  if (region.shared && !written) fault(code, "read of shared memory that this block has not written: a missing barrier?");
}

[[noreturn]] void out_of_bounds(uintptr_t address, size_t size, bool writes, void* code) {
  const Region* nearest = &regions[0];
  auto distance = [&](const Region& r) {
    return address < r.begin ? r.begin - address : address - std::min(address, r.end);
  };
  for (const Region& region : regions)
    if (distance(region) < distance(*nearest)) nearest = &region;
  fault(code, "out-of-bounds %s of %zu bytes at byte %lld of %s, which has %zu", writes ? "write" : "read", size,
        (long long)(address - nearest->begin), nearest->name, size_t(nearest->end - nearest->begin));
}

void check(const void* pointer, size_t size, bool writes, bool atomic, void* code) {
  const uintptr_t address = uintptr_t(pointer);
  const Fiber& fiber = fibers[running];
  if (address - uintptr_t(fiber.stack) < STACK_BYTES || !size) return;
  if (address - uintptr_t(&fiber.place) < sizeof fiber.place) return;
  for (Region& region : regions) {
    if (address < region.begin || address >= region.end || size > region.end - address) continue;
    if (writes && !region.writable) fault(code, "write to %s, which is const", region.name);
    if (region.history) check_races(region, address, size, writes, atomic, code);
    // As if each array began a sector, which on a GPU it does.
    const uintptr_t counted = address - (region.shared ? 0 : region.begin % SECTOR_BYTES);
    const bool is_constant = !region.shared && address - library_base < library_end - library_base;
    if (counts && !is_constant) count_access(counted, size, region.shared, atomic && writes, code);
    return;
  }
  out_of_bounds(address, size, writes, code);
}

}  // namespace

#define CALLER __builtin_return_address(0)
#define HOOKS(size)                                                                      \
  void __tsan_read##size(void* at) { check(at, size, false, false, CALLER); }            \
  void __tsan_write##size(void* at) { check(at, size, true, false, CALLER); }

extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* at, size_t size) { check(at, size, false, false, CALLER); }
void __tsan_write_range(void* at, size_t size) { check(at, size, true, false, CALLER); }
void __tsan_init() {}

void emulator_atomic_access(const void* at, unsigned size, bool writes) {
  if (uintptr_t(at) % size) fault(CALLER, "misaligned %u-byte atomic", size);
  check(at, size, writes, true, CALLER);
}

struct AlignmentCheck { const char* file; unsigned line, column; const void* type; unsigned char log_alignment; };
void __ubsan_handle_type_mismatch_v1(const AlignmentCheck* data, uintptr_t address) {
  const unsigned alignment = 1u << data->log_alignment;
  fault(CALLER, "misaligned access: the address is %u past a multiple of %u", unsigned(address % alignment), alignment);
}
void __ubsan_handle_out_of_bounds(const void*, intptr_t index) {
  fault(CALLER, "out-of-bounds index %d into an array", int(index));
}
void __ubsan_handle_divrem_overflow() { fault(CALLER, "integer division by zero"); }
}
