// What the library's files and Python share. Python owns this memory, and wire.py has the same layout.
#pragma once
#include <rtkernels/host/wire.h>

namespace rtkernels {
struct Launch {
  int64_t kernel, grid[3], block[3], shared_bytes;
  alignas(64) char parameters[32768];  // CUDA's limit
};
struct Shared {
  int64_t* wire;
  int64_t capacity;   // in words
  int64_t position;   // of the next word to read or write
  int64_t questions;  // how often the call has asked about a tensor, which shows how far it got
  int64_t located_at;  // the number of the last question about a device
  Held* located;       // and the tensor that it was about
  int64_t open_launches;  // several, if an argument of one launch makes another
  alignas(64) Launch launches[4];
};
extern Shared* shared;
}  // namespace rtkernels

// These are Python functions.
extern "C" {
void rtkernels_serve();
void rtkernels_launch();  // starts the last open launch
void rtkernels_grow_wire();
char* rtkernels_new_block(size_t bytes, size_t item_bytes);
void rtkernels_free_block(void* block);
}
