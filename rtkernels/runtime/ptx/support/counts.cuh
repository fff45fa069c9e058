// Counts one request of a warp as a GPU's memory system would see it.

constexpr int SECTOR_BYTES = 32, BANKS = 32, BANK_BYTES = 4;

// Adds an item to a list of distinct ones. True if it is new.
__device__ bool add_distinct(Word* items, int& count, Word item) {
#pragma unroll 1
  for (int index = 0; index < count; ++index)
    if (items[index] == item) return false;
  items[count++] = item;
  return true;
}

// The banks serve 128 bytes' worth of lanes at once. Lanes that want the same word share it.
__device__ int conflicts_of(const Word* addresses, unsigned active, int size) {
  const int words_each = max(size / BANK_BYTES, 1), lanes_at_once = BANKS / words_each;
  int conflicts = 0;
#pragma unroll 1
  for (int first = 0; first < 32; first += lanes_at_once) {
    Word words[32];
    int in_bank[BANKS] = {}, count = 0, passes = 1;
#pragma unroll 1
    for (int lane = first; lane < first + lanes_at_once; ++lane) {
      if (!(active >> lane & 1)) continue;
      const Word word = addresses[lane] / BANK_BYTES;
      if (add_distinct(words, count, word)) passes = max(passes, ++in_bank[word & (BANKS - 1)]);
    }
    conflicts += passes - 1;
  }
  return conflicts;
}

EXPORTED Word count(Worker* worker, const Word* addresses, Word size, Word tag, Word active) {
  Launch& launch = launch_of(worker);
  const Word leader = addresses[__ffs(unsigned(active)) - 1];
  if (holds(worker->shared, worker->shared + launch.shared_bytes, leader, size))
    return launch.bank_conflicts += conflicts_of(addresses, active, size);
  const Region* region = region_of(worker, leader, size);
  if (!region || region->begin == launch.variables) return 0;  // locals, parameters and constants
  Word sectors[32];
  int count = 0;
#pragma unroll 1
  for (int lane = 0; lane < 32; ++lane)  // as if each array began a sector, which on a GPU it does
    if (active >> lane & 1) add_distinct(sectors, count, (addresses[lane] - region->begin) / SECTOR_BYTES);
  if (tag & WRITES && tag & ATOMIC) launch.atomics += __popc(unsigned(active));
  return launch.sectors += count;
}
