// The wire to Python, and the heap.
#include <rtkernels/library/shared.h>

namespace rtkernels {
Shared* shared;
Held nothing = {0, 0, nullptr, 46, 0, -1, 1, {0, 1}};  // as torch's undefined tensor, it has one axis of length 0
extern const Value absent(ABSENT);

extern "C" void rtkernels_connect(Shared* with_python) { shared = with_python; }

__noinline__ void put_word(int64_t word) {
  if (shared->position == shared->capacity) rtkernels_grow_wire();
  shared->wire[shared->position++] = word;
}
__noinline__ void put_words(int64_t first, int64_t second) { put_word(first), put_word(second); }

__noinline__ void put_text(const char* text, int64_t length) {
  put_words(TEXT, length = length < 0 ? strlen(text) : length);
#pragma unroll 1
  for (int64_t i = 0; i < length; ++i) {
    if (i % 8 == 0) put_word(0);
    ((char*)&shared->wire[shared->position - 1])[i % 8] = text[i];
  }
}

__noinline__ void put_value(const Value& value) {
  int64_t tag = value.tag;
  if (tag == TEXT) return put_text((const char*)value.first, value.second);
  if (tag < ABSENT) {
    put_word(tag);
    if (tag != NONE && tag != ELLIPSIS) put_word(value.first);
    if (tag == SLICE) put_words(value.second, value.third);
  }
  if (tag <= ABSENT) return;
  put_words(LIST, value.second);
#pragma unroll 1
  for (int64_t i = 0; i < value.second; ++i) {
    const char* item = (const char*)value.first + i * value.third;
    if (tag == VALUES) put_value(*(const Value*)item);
    else if (value.third == 8) put_words(tag == INTS ? INT : tag == REALS ? REAL : HELD, *(const int64_t*)item);
    else if (tag == REALS) put_words(REAL, __double_as_longlong(*(const float*)item));
    else
      put_words(INT, value.third == 4   ? *(const int*)item
                     : value.third == 2 ? *(const short*)item
                                        : *(const uint8_t*)item);
  }
}

__noinline__ int64_t take_word() { return shared->wire[shared->position++]; }
double take_real() { return __longlong_as_double(take_word()); }
Held* take_held() {
  Held* held = (Held*)take_word();
  return held ? (++held->references, held) : &nothing;
}
const char* take_text(size_t& length) {
  length = take_word();
  return (const char*)(shared->wire + std::exchange(shared->position, shared->position + (length + 7) / 8));
}

void open_result() { shared->position = 0; }
__noinline__ void open_request(const char* service) { shared->position = 0, put_text(service); }
__noinline__ void send_request() { rtkernels_serve(), shared->position = 0; }

__noinline__ void raise(const char* kind, const char* message) {
  ask("fail", kind, message);
  __trap();  // never reached: Python has unwound the call
}

// Small blocks come in powers of two, from chunks of Python's. Larger ones are each Python's own, so an overrun
// of one is caught. The word before a block is its size. memory.py counts on both.
constexpr size_t HEADER = 16, LARGEST_SMALL = 2048, CHUNK = 32768;
static void* unused_blocks[12];  // a list for each size
static int size_class(size_t bytes) { return 64 - __clzll(bytes + HEADER - 1); }
}  // namespace rtkernels

using namespace rtkernels;

extern "C" __noinline__ void* malloc(size_t bytes) {
  // A kernel may not read `shared`, so it gets zeros.
  assert(shared->capacity && "on the CPU, a kernel cannot use malloc or new");
  char* block;
  if (bytes > LARGEST_SMALL - HEADER) {
    block = rtkernels_new_block(bytes, 0);
  } else {
    void*& unused = unused_blocks[size_class(bytes += !bytes)];
    if (!unused) {
      size_t step = size_t(1) << size_class(bytes);
      char* chunk = rtkernels_new_block(CHUNK, step);
#pragma unroll 1
      for (size_t at = HEADER; at < CHUNK; at += step)
        *(void**)(chunk + at) = std::exchange(unused, chunk + at);
    }
    block = (char*)std::exchange(unused, *(void**)unused);
  }
  return ((size_t*)block)[-1] = bytes, block;
}

extern "C" __noinline__ void free(void* block) {
  if (!block) return;
  size_t bytes = std::exchange(((size_t*)block)[-1], 0);
  if (!bytes) raise("", "free() of memory that is not allocated");
  if (bytes > LARGEST_SMALL - HEADER) rtkernels_free_block(block);
  else *(void**)block = std::exchange(unused_blocks[size_class(bytes)], block);
}

void* calloc(size_t count, size_t size) { return memset(malloc(count * size), 0, count * size); }
void* realloc(void* block, size_t size) {
  void* moved = malloc(size);
  if (block) memcpy(moved, block, std::min(size, ((size_t*)block)[-1])), free(block);
  return moved;
}
