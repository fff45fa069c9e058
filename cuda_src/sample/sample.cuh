// What sample's three kernels share. A group of LANES threads takes one row of one group of channels, and
// neighbours take that row's other groups. Every lane works out each stencil, and then handles its own channels.
#include "filter.cuh"
#include "strip.cuh"

constexpr Border BORDERS[AXES] = {AXIS_BORDERS};
constexpr int SOME_PARAMETERS = PARAMETERS ? PARAMETERS : 1;  // an array cannot be empty
// A wide filter has many loads in flight, and gets all the registers that a thread can have.
constexpr int SAMPLE_BLOCKS = TAPS > 2 ? 1 : RESIDENT_BLOCKS;

// For the points, the weights and the origin.
struct Offsets { long long of[3] = {}; };

// Where each sample lies. `rows` has the size and three strides of each of `rank` leading axes, and `inner`
// the three strides of G, of P and of N. A broadcast axis has the stride 0.
struct Samples {
  const POINT_T* points;
  const WEIGHT_T* weights;
  const ORIGIN_T* origin;
  const List<long long, 9>& inner;
  Offsets row;
  long long image;
  bool sound;  // the image exists

  DEVICE Samples(const POINT_T* points, const WEIGHT_T* weights, const ORIGIN_T* origin, const long long* batch,
                 const List<long long, ROW_TABLE>& rows, int rank, const List<long long, 9>& inner,
                 long long images, long long index)
      : points(points), weights(weights), origin(origin), inner(inner) {
#pragma unroll
    for (int axis = ROW_TABLE / 4 - 1; axis >= 0; --axis) {
      if (axis >= rank) continue;
      const long long place = axis ? index % rows.at[4 * axis] : index;
      if (axis) index /= rows.at[4 * axis];
#pragma unroll
      for (int i = 0; i < 3; ++i) row.of[i] += place * rows.at[4 * axis + 1 + i];
    }
    image = batch ? batch[index] : index;
    sound = image >= 0 && image < images;
    if (!sound) image = 0;
  }

  DEVICE long long offset(int operand, int group, int point, int axis) const {
    return row.of[operand] + group * inner.at[operand] + point * inner.at[3 + operand] + axis * inner.at[6 + operand];
  }
  DEVICE real weight(int group, int point, int count) const {
    return weights ? real(widen(weights[offset(1, group, point, 0)])) : 1 / real(count);
  }
  // In an image that does not exist, a point reads nothing.
  DEVICE real position(int group, int point, int axis) const {
    real sum = widen(points[offset(0, group, point, axis)]);
    if (origin) sum += widen(origin[offset(2, group, point, axis)]);
    return !sound ? real(not_a_number()) : TAPS == 1 ? floor(sum + real(0.5)) : sum;
  }
};

// One axis's pixels, their weights, and the weights' derivatives.
struct Line {
  int index[TAPS];
  real weight[TAPS], slope[TAPS], by_parameter[SOME_PARAMETERS][TAPS];

  template <int AXIS>
  DEVICE void place(real position, int size, int stride, const List<real, TERMS>& polynomials, const real* parameters) {
    place_taps<BORDERS[AXIS]>(index, position, size, 0, stride, [&](int tap, int step, real fraction) {
#ifdef FILTER_PROFILE
      real own[SOME_PARAMETERS] = {};
      profile(step, step > 0 ? step - fraction : fraction - step, weight[tap], slope[tap], parameters, own);
      if (step > 0) slope[tap] = -slope[tap];
#pragma unroll
      for (int i = 0; i < PARAMETERS; ++i) by_parameter[i][tap] = own[i];
#else
      const int first = (AXIS * TAPS + tap) * TAPS;
      weight[tap] = polynomials.at[first + TAPS - 1], slope[tap] = 0;
#pragma unroll
      for (int power = TAPS - 2; power >= 0; --power) {
        slope[tap] = power == TAPS - 2 ? weight[tap] : slope[tap] * fraction + weight[tap];
        weight[tap] = weight[tap] * fraction + polynomials.at[first + power];
      }
#endif
    });
#ifdef FILTER_NORMALIZED
    const real share = normalize_weights(weight);
    normalize_derivative(slope, weight, share);
#pragma unroll
    for (int i = 0; i < PARAMETERS; ++i) normalize_derivative(by_parameter[i], weight, share);
#endif
  }
};

// array[tap], which stays in registers even if `tap` is not a constant.
template <class T> DEVICE T pick(const T (&array)[TAPS], int tap) {
  T found = array[0];
#pragma unroll
  for (int i = 1; i < TAPS; ++i) found = i == tap ? array[i] : found;
  return found;
}

// A filtered number, and its derivatives.
struct Filtered {
  real value = 0, by_axis[AXES] = {}, by_parameter[SOME_PARAMETERS] = {};

  DEVICE void add(const Filtered& other) {
    value += other.value;
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) by_axis[axis] += other.by_axis[axis];
#pragma unroll
    for (int i = 0; i < PARAMETERS; ++i) by_parameter[i] += other.by_parameter[i];
  }
};

struct Stencil {
  Line lines[AXES];

  DEVICE Stencil(const Samples& samples, int group, int point, const List<int, AXES>& sides,
                 const List<real, TERMS>& polynomials, const real* parameters) {
    place<0>(samples, group, point, sides, polynomials, parameters, 1);
  }

  // Calls visit(pixel, inside, weight) for each tap. One that is not inside must not be touched.
  template <int AXIS = AXES - 1, class Visit>
  DEVICE void for_each_tap(real weight, Visit visit, unsigned pixel = 0, bool inside = true) const {
    const Line& line = lines[AXIS];
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      const bool within = inside && line.index[tap] >= 0;
      if constexpr (AXIS == 0) visit(pixel + line.index[tap], within, weight * line.weight[tap]);
      else for_each_tap<AXIS - 1>(weight * line.weight[tap], visit, pixel + line.index[tap], within);
    }
  }

  // Filters read(pixel, inside), summing one axis away at a time.
  template <int AXIS = AXES - 1, class Read>
  DEVICE Filtered filter(Read read, unsigned pixel = 0, bool inside = true) const {
    const Line& line = lines[AXIS];
    Filtered sum;
    constexpr int AT_ONCE = AXIS == 2 && TAPS > 2 ? 1 : TAPS;  // the loads of all layers at once would spill
#pragma unroll AT_ONCE
    for (int tap = 0; tap < TAPS; ++tap) {
      const int index = pick(line.index, tap);
      const real weight = pick(line.weight, tap);
      Filtered part;
      if constexpr (AXIS == 0) part.value = read(pixel + index, inside && index >= 0);
      else part = filter<AXIS - 1>(read, pixel + index, inside && index >= 0);
      sum.value += weight * part.value;
      sum.by_axis[AXIS] += pick(line.slope, tap) * part.value;
#pragma unroll
      for (int axis = 0; axis < AXIS; ++axis) sum.by_axis[axis] += weight * part.by_axis[axis];
#pragma unroll
      for (int i = 0; i < PARAMETERS; ++i)
        sum.by_parameter[i] += pick(line.by_parameter[i], tap) * part.value + weight * part.by_parameter[i];
    }
    return sum;
  }

 private:
  template <int AXIS>
  DEVICE void place(const Samples& samples, int group, int point, const List<int, AXES>& sides,
                    const List<real, TERMS>& polynomials, const real* parameters, int stride) {
    lines[AXIS].template place<AXIS>(samples.position(group, point, AXIS), sides.at[AXIS], stride, polynomials, parameters);
    if constexpr (AXIS + 1 < AXES)
      place<AXIS + 1>(samples, group, point, sides, polynomials, parameters, stride * sides.at[AXIS]);
  }
};
