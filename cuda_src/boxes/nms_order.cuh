// NMS's stable sort by falling score. nms_runs sorts runs of RUN scores, and nms_merge joins FAN runs at a time
// until no more than FAN are left, which nms_sort joins. A run is its scores' keys, and the boxes' indices.
#include "box.cuh"

constexpr long long LARGEST_KEY = 0x7fffffffffffffff;

// Integers in the order of the numbers, with NaN on top and both zeros equal.
DEVICE long long key(long long x) { return x; }
DEVICE long long key(double x) {
  const long long size = __double_as_longlong(x) & LARGEST_KEY;
  return x != x ? LARGEST_KEY : x < 0 ? -size : size;
}

// Where keys[place] goes when its run is merged with the others of its FAN. `run` is a power of two.
// The binary searches advance together, so that their loads are in flight at once. Ties go to the earlier run.
DEVICE long long merged_place(const long long* keys, long long count, long long run, long long place) {
  if (count <= run) return place;
  const long long own = keys[place], first = place & -(FAN * run), own_start = place & -run;
  long long ahead[FAN] = {};
  for (long long step = run; step > 0; step /= 2) {
    long long seen[FAN];
    bool exists[FAN];
#pragma unroll
    for (int other = 0; other < FAN; ++other) {
      const long long start = first + other * run, probe = start + ahead[other] + step - 1;
      exists[other] = start != own_start && probe < min(start + run, count);
      seen[other] = keys[exists[other] ? probe : place];
    }
#pragma unroll
    for (int other = 0; other < FAN; ++other)
      if (exists[other] && (first + other * run < own_start ? seen[other] >= own : seen[other] > own)) ahead[other] += step;
  }
  long long merged = first + place - own_start;
#pragma unroll
  for (int other = 0; other < FAN; ++other) merged += ahead[other];
  return merged;
}
