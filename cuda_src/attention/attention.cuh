// What attention's forward and backward kernels share: who works on what, and where the samples lie.
// A block takes consecutive queries of one (image, head), since neighbours read the same pixels.
// A group of LANES threads takes one query. Its lanes split the samples to work out pixels and weights
// once, and pass them round in shared memory. Then each lane handles its own channels of every sample.
#include "filter.cuh"
#include "strip.cuh"

template <class... Counts> __host__ __device__ constexpr int total(Counts... counts) { return (0 + ... + counts); }

constexpr int SAMPLES = total(POINTS_PER_LEVEL);
constexpr int SLOTS = (SAMPLES + LANES - 1) / LANES;  // samples that a lane keeps
constexpr bool FUSED = REFERENCE_SIZE > 0;
constexpr int POINTS = SAMPLES / LEVELS;  // the fused form has as many on every level
constexpr int MAX_SIDE = 1 << 20;

struct alignas(16) Level { int width, height, start, sound; };

// Fills `levels` with each sample's level. Sizes on the device are checked here, for nobody else has
// seen them: unless they add up to `pixels`, every level is empty and not sound.
DEVICE void describe_levels(Level* levels, const List<int, SIDES>& sizes, const long long* shapes,
                            const long long* starts, int pixels) {
  constexpr int points[LEVELS] = {POINTS_PER_LEVEL};
  for (int sample = threadIdx.x; sample < SAMPLES; sample += THREADS) {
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
      if (sample >= first_sample) own = {int(width), int(height), int(start), 1};
      if (sound) start += height * width;
      first_sample += points[level];
    }
    if (!sound || start != pixels) own = {};
    levels[sample] = own;
  }
  __syncthreads();
}

struct Query {
  bool active;      // groups past the last query still take part in shuffles
  long long index;  // in [B, Q]
  long long row;    // in [B, Q, H]
  long long first_value_row;  // of this image and head, in [B, S, H]

  DEVICE Query(int pixels, int queries, int heads) {
    constexpr unsigned PER_BLOCK = THREADS / LANES;
    const unsigned tiles = (queries + PER_BLOCK - 1) / PER_BLOCK;
    const unsigned head = blockIdx.x % heads, tile = blockIdx.x / heads % tiles, image = blockIdx.x / heads / tiles;
    const unsigned query = tile * PER_BLOCK + threadIdx.x / LANES;
    active = query < queries;
    index = (long long)image * queries + (active ? query : 0);
    row = index * heads + head;
    first_value_row = (long long)image * pixels * heads + head;
  }
};

// Lane `i` of a group keeps samples i, i + LANES, and so on.
DEVICE int own_sample(int slot) { return slot * LANES + lane_in_group(); }
DEVICE bool exists(int sample) { return SAMPLES % LANES == 0 || sample < SAMPLES; }
DEVICE real from_owner(real kept, int owner) { return LANES == 1 ? kept : __shfl_sync(WHOLE_WARP, kept, owner, LANES); }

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

  DEVICE void softmax() {
    real largest = weight[0], sum = 0;
#pragma unroll
    for (int slot = 1; slot < SLOTS; ++slot) largest = fmax(largest, weight[slot]);
    largest = group_max<LANES>(largest);
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) sum += weight[slot] = exp(weight[slot] - largest);
    const real share = 1 / group_sum<LANES>(sum);
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) weight[slot] *= share;
  }
};

// A spare entry after each group's puts the groups of a warp in different banks.
using Exchange = Footprint[LANES == 1 ? 1 : THREADS + THREADS / LANES];

// Calls visit(slot, owner, footprint) for every sample, on all lanes of the group.
// If WEIGHTED, the footprint's weights include the sample's.
template <bool WEIGHTED, class Visit>
DEVICE void for_each_sample(const OwnSamples& own, const Level* levels, Exchange& exchange, Visit visit) {
  constexpr int AT_ONCE = UNROLL;
#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot) {
    const Level level = levels[exists(own_sample(slot)) ? own_sample(slot) : 0];
    Footprint footprint = Footprint::at(own.x[slot], own.y[slot], level.width, level.height, level.start);
    if (WEIGHTED) footprint = footprint.times(own.weight[slot]);
    if constexpr (LANES == 1) {
      visit(slot, 0, footprint);
    } else {
      Footprint* group = exchange + threadIdx.x / LANES * (LANES + 1);
      group[lane_in_group()] = footprint;
      __syncwarp();
      const int owners = min(LANES, SAMPLES - slot * LANES);
#pragma unroll AT_ONCE
      for (int owner = 0; owner < owners; ++owner) visit(slot, owner, Footprint(group[owner]));
      __syncwarp();
    }
  }
}
