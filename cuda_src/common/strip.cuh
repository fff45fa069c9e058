// A thread's share of a row of CHANNELS channels. LANES neighbouring threads cover a span of the row:
// each holds PACKS vectors of PACK_WIDTH channels, dealt out in turn so that every load is coalesced.
#include "common.cuh"

constexpr int HELD = PACKS * PACK_WIDTH;
constexpr int SPAN = HELD * LANES;

// Allows up to 128 registers a thread. Left to itself, the compiler spills a few to stay within 64.
constexpr int RESIDENT_BLOCKS = THREADS >= 512 || sizeof(real) == 8 ? 1 : 512 / THREADS;

DEVICE int lane_in_group() { return threadIdx.x % LANES; }
DEVICE bool in_row(int channel) { return CHANNELS % SPAN == 0 || channel < CHANNELS; }

// Rows that lie `stride` elements apart. Finding one takes a single 32 x 32 + 64 bit multiply-add.
template <class T> struct Rows {
  unsigned long long first;
  unsigned stride_bytes;

  DEVICE Rows(T* row, unsigned stride) : first(__cvta_generic_to_global(row)), stride_bytes(stride * sizeof(T)) {
#ifdef __CUDACC__
    asm("" : "+l"(first));  // no instruction: it stops the compiler from redoing the sum behind `row` at every use
#endif
  }
  DEVICE T* operator[](unsigned row) const {
    return (T*)__cvta_global_to_generic(first + (unsigned long long)row * stride_bytes);
  }
};

// The bits of a pack, as the widest type that one load fills.
template <int BYTES> struct Word;
template <> struct Word<2> { using type = unsigned short; };
template <> struct Word<4> { using type = unsigned; };
template <> struct Word<8> { using type = uint2; };
template <> struct Word<16> { using type = uint4; };

// WIDTH is PACK_WIDTH, or 1 for the layout in which scalar atomics coalesce.
template <int WIDTH> struct Channels {
  real at[HELD] = {};

  static DEVICE int first_channel(int span) { return span + lane_in_group() * WIDTH; }
  static DEVICE int after_first(int held) { return held / WIDTH * LANES * WIDTH + held % WIDTH; }
  static DEVICE int channel(int span, int held) { return first_channel(span) + after_first(held); }

  // `own` points at this thread's first channel. Zeros unless `wanted`.
  template <class T> static DEVICE Channels load_own(const T* own, int span, bool wanted) {
    using Bits = typename Word<sizeof(T) * WIDTH>::type;
    Channels loaded;
#pragma unroll
    for (int held = 0; held < HELD; held += WIDTH) {
      Bits bits = {};
      if (wanted && in_row(channel(span, held))) bits = __ldg(reinterpret_cast<const Bits*>(own + after_first(held)));
      Pack<T, WIDTH> pack;
      memcpy(&pack, &bits, sizeof bits);
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) loaded.at[held + i] = widen(pack.at[i]);
    }
    return loaded;
  }

  template <class T> static DEVICE Channels load(const T* row, int span) {
    return load_own(row + first_channel(span), span, true);
  }

  template <class T> static DEVICE Channels load_planar(const T* row, long long stride, int span, bool wanted = true) {
    Channels loaded;
#pragma unroll
    for (int held = 0; held < HELD; ++held)
      if (wanted && in_row(channel(span, held))) loaded.at[held] = widen(row[channel(span, held) * stride]);
    return loaded;
  }

  template <class T> DEVICE void store(T* row, int span) const {
    using Bits = typename Word<sizeof(T) * WIDTH>::type;
#pragma unroll
    for (int held = 0; held < HELD; held += WIDTH) {
      Pack<T, WIDTH> pack;
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) pack.at[i] = convert<T>(at[held + i]);
      Bits bits;
      memcpy(&bits, &pack, sizeof bits);
      if (in_row(channel(span, held))) *reinterpret_cast<Bits*>(row + channel(span, held)) = bits;
    }
  }

  template <class T> DEVICE void store_planar(T* row, long long stride, int span) const {
#pragma unroll
    for (int held = 0; held < HELD; ++held)
      if (in_row(channel(span, held))) row[channel(span, held) * stride] = convert<T>(at[held]);
  }

  DEVICE void fill(real value) {
#pragma unroll
    for (int held = 0; held < HELD; ++held) at[held] = value;
  }

  DEVICE void add(real weight, const Channels& other) {
#pragma unroll
    for (int held = 0; held < HELD; ++held) at[held] += weight * other.at[held];
  }

  DEVICE real dot(const Channels& other) const {
    real sum = 0;
#pragma unroll
    for (int held = 0; held < HELD; ++held) sum += at[held] * other.at[held];
    return sum;
  }
};

using Strip = Channels<PACK_WIDTH>;
