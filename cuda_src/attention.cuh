// What attention's kernels share: who works on what, and where the samples lie.
// A block takes tiles of consecutive queries of one (image, head), since neighbours read the same pixels.
// OWNERS neighbouring threads split one query's samples, and work out their pixels and weights once.
#include "filter.cuh"
#include "strip.cuh"

template <class... Counts> __host__ __device__ constexpr int total(Counts... counts) { return (0 + ... + counts); }

constexpr int SAMPLES = total(POINTS_PER_LEVEL);
constexpr int SLOTS = (SAMPLES + OWNERS - 1) / OWNERS;  // samples that a thread owns
constexpr int SLOTS_UNROLLED = SLOTS <= 8 ? SLOTS : 1;  // many points would take minutes to compile
constexpr int TAPS_UNROLLED = UNROLL;
constexpr int TILE_QUERIES = THREADS / OWNERS;
constexpr bool FUSED = REFERENCE_SIZE > 0;
constexpr int POINTS = SAMPLES / LEVELS;  // the fused form has as many on every level
constexpr int MAX_SIDE = 1 << 20;

struct alignas(16) Level { int width, height, start, sound; };

// Each sample's level, and then the levels in their order.
using Levels = Level[SAMPLES + LEVELS];

// Sizes on the device are checked here, for nobody else has seen them:
// unless they add up to `pixels`, every level is empty and not sound.
DEVICE void describe_levels(Level* levels, const List<int, SIDES>& sizes, const long long* shapes,
                            const long long* starts, int pixels) {
  constexpr int points[LEVELS] = {POINTS_PER_LEVEL};
  for (int entry = threadIdx.x; entry < SAMPLES + LEVELS; entry += THREADS) {
    Level own = {};
    bool sound = true;
    long long start = 0;
    int first_sample = 0;
#pragma unroll
    for (int level = 0; level < LEVELS; ++level) {
      const long long height = shapes ? shapes[2 * level] : sizes.at[2 * level];
      const long long width = shapes ? shapes[2 * level + 1] : sizes.at[2 * level + 1];
      sound = sound && height >= 0 && height <= MAX_SIDE && width >= 0 && width <= MAX_SIDE;
      sound = sound && (!starts || starts[level] == start);
      if (entry < SAMPLES ? entry >= first_sample : entry == SAMPLES + level)
        own = {int(width), int(height), int(start), 1};
      if (sound) start += height * width;
      first_sample += points[level];
    }
    if (!sound || start != pixels) own = {};
    levels[entry] = own;
  }
  __syncthreads();
}

// In an encoder each pixel is a query that samples around itself. Taking a level in strips of STRIP_ROWS
// rows, column by column, makes a tile a compact patch, whose samples fall on few pixels.
DEVICE unsigned in_strip_order(unsigned turn, const Level* levels) {
  Level level = levels[SAMPLES];
#pragma unroll
  for (int next = 1; next < LEVELS; ++next)
    if (turn >= levels[SAMPLES + next].start) level = levels[SAMPLES + next];
  if (!level.sound) return turn;
  const unsigned within = turn - level.start, top = within / (STRIP_ROWS * level.width) * STRIP_ROWS;
  const unsigned rows = min(unsigned(STRIP_ROWS), level.height - top), place = within - top * level.width;
  return level.start + (top + place % rows) * level.width + place / rows;
}

struct Query {
  bool active;      // threads past the last query still take part in shuffles
  long long index;  // in [B, Q]
  long long row;    // in [B, Q, H]
  long long first_value_row;  // of this image and head, in [B, S, H]
};

// The grid's blocks split the tiles evenly, in runs. All of a block's threads call visit(query) for each.
template <class Visit>
DEVICE void for_each_tile(const Level* levels, unsigned all_tiles, int pixels, int queries, int heads, Visit visit) {
  const unsigned tiles = (queries + TILE_QUERIES - 1u) / TILE_QUERIES;  // of one (image, head)
  const unsigned least = all_tiles / gridDim.x, longer = all_tiles % gridDim.x;
  const unsigned first = blockIdx.x * least + min(blockIdx.x, longer), end = first + least + (blockIdx.x < longer);
  for (unsigned tile = first; tile < end; ++tile) {
    const unsigned plane = tile / tiles, image = plane / heads, head = plane % heads;
    const unsigned turn = tile % tiles * TILE_QUERIES + threadIdx.x / OWNERS;
    const bool active = turn < queries;
    const long long index = (long long)image * queries + (!active ? 0 : ENCODER ? in_strip_order(turn, levels) : turn);
    visit(Query{active, index, index * heads + head, (long long)image * pixels * heads + head});
  }
}

// Owner `i` of a query keeps samples i, i + OWNERS, and so on.
DEVICE int own_sample(int slot) { return slot * OWNERS + threadIdx.x % OWNERS; }
DEVICE bool exists(int sample) { return SAMPLES % OWNERS == 0 || sample < SAMPLES; }

// One coordinate of one sample.
struct Coordinate {
  real offset;      // as given: a location, or in the fused form an offset
  real per_offset;  // the position's derivative by it
  real position;    // in pixels

  DEVICE Coordinate(const Query& query, int sample, int axis, int size, const LOCATION_T* locations,
                    const REFERENCE_T* reference) {
    offset = widen(locations[(query.row * SAMPLES + sample) * 2 + axis]);
    per_offset = size;
    if constexpr (FUSED) {
      reference += (query.index * LEVELS + sample / POINTS) * REFERENCE_SIZE + axis;
      per_offset = REFERENCE_SIZE == 2 ? 1 : widen(reference[2]) * (size * (real(0.5) / POINTS));
      position = fma(offset, per_offset, fma(real(widen(reference[0])), real(size), real(-0.5)));
    } else if constexpr (TAPS == 1) {
      // Rounded twice, as torch would. The difference is NaN for a location that is not finite.
      const real within = fmin(fmax(offset, real(0)), real(1));
      const real scaled = sizeof(real) == 4 ? __fmul_rn(within, size) : __dmul_rn(within, size);
      position = scaled + real(0.5) + (offset - offset);
    } else {
      position = fma(offset, per_offset, real(-0.5));
    }
  }
};

struct Sample { real x, y, weight; };

DEVICE Footprint footprint_of(const Sample& sample, int slot, const Level* levels) {
  const Level level = exists(own_sample(slot)) ? levels[own_sample(slot)] : Level{};
  return Footprint::at(sample.x, sample.y, level.width, level.height, level.start);
}

struct OwnSamples {
  real x[SLOTS], y[SLOTS], weight[SLOTS];

  DEVICE OwnSamples(const Query& query, const Level* levels, const LOCATION_T* locations, const WEIGHT_T* weights,
                    const REFERENCE_T* reference) {
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
      const int sample = own_sample(slot);
      x[slot] = y[slot] = 0;
      weight[slot] = FUSED ? -infinity() : 0;
      if (!exists(sample)) continue;
      x[slot] = Coordinate(query, sample, 0, levels[sample].width, locations, reference).position;
      y[slot] = Coordinate(query, sample, 1, levels[sample].height, locations, reference).position;
      weight[slot] = widen(weights[query.row * SAMPLES + sample]);
    }
    if (FUSED) softmax();
  }

  // By comparison, since an index that is not constant would move the arrays to local memory.
  DEVICE Sample operator[](int slot) const {
    Sample sample = {x[0], y[0], weight[0]};
#pragma unroll
    for (int other = 1; other < SLOTS; ++other)
      if (slot == other) sample = {x[other], y[other], weight[other]};
    return sample;
  }

  DEVICE void softmax() {
    real largest = weight[0], sum = 0;
#pragma unroll
    for (int slot = 1; slot < SLOTS; ++slot) largest = fmax(largest, weight[slot]);
    largest = group_max<OWNERS>(largest);
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) sum += weight[slot] = exp(weight[slot] - largest);
    const real share = 1 / group_sum<OWNERS>(sum);
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) weight[slot] *= share;
  }
};

// Where a query's owners are also the LANES threads that split its channels, they pass their taps round here.
struct alignas(16) Exchange { int pixels[THREADS]; real weights[THREADS]; };

// Each owner offers one tap of its sample in `slot`. All then run visit(owner, pixel, weight) on every offer,
// one visit after the other.
template <class... Visits> DEVICE void share_taps(Exchange& exchange, int slot, int pixel, real weight, Visits... visits) {
  if constexpr (LANES == 1) {
    (visits(0, pixel, weight), ...);
  } else {
    exchange.pixels[threadIdx.x] = pixel, exchange.weights[threadIdx.x] = weight;
    __syncwarp();
    int pixels[LANES];
    real weights[LANES];
    copy_aligned(pixels, exchange.pixels + threadIdx.x / LANES * LANES);
    copy_aligned(weights, exchange.weights + threadIdx.x / LANES * LANES);
    const auto on_every_offer = [&](auto visit) {
#pragma unroll
      for (int owner = 0; owner < LANES; ++owner)
        if (slot * LANES + owner < SAMPLES) visit(owner, pixels[owner], weights[owner]);
    };
    (on_every_offer(visits), ...);
    __syncwarp();
  }
}
