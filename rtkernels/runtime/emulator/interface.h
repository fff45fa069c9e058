// What a kernel library asks of the scheduler.
#pragma once

struct dim3 { unsigned x, y, z; };
struct ThreadPlace { dim3 thread, block, block_size, grid_size; };

#pragma GCC visibility push(default)
extern "C" {
const ThreadPlace* emulator_place() __attribute__((const));
// Both wait for the other threads. The first counts the block's votes; the second gives each lane's word.
int emulator_block_barrier(int vote);
const unsigned long long* emulator_warp_exchange(unsigned mask, unsigned long long word, bool orders_memory);
// Waits too, and gives the lanes that came to the same `site`. Sites count up through the source.
unsigned emulator_active_lanes(int site);
// Bounds are checked; such accesses may overlap between threads.
void emulator_atomic_access(const void* address, unsigned size, bool writes);
extern char emulator_dynamic_shared[];
void emulator_trap(const char* reason);
}
#pragma GCC visibility pop
