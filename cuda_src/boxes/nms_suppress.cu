// NMS, step 4: one chunk's winners suppress the boxes of all later chunks, ranks [start, stop).
// One thread takes one later box, and the block passes through the winners a tile at a time.
#include "box_tile.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    nms_suppress(const double* boxes, const float* bounds, const long long* labels, double cut, long long start,
                 long long stop, int chunk, const long long* kept_before, const long long* winners, bool* suppressed) {
  __shared__ Tile tile;
  const long long rank = start + thread_in_grid(), end = kept_before[chunk + 1];
  const Entry own = ranked_entry(boxes, bounds, labels, min(rank, stop - 1));
  bool stands = rank < stop && !suppressed[rank];
  for (long long first = kept_before[chunk]; first < end && __syncthreads_or(stands); first += WORD) {
    const int count = min(end - first, (long long)WORD);
    tile.fill(count, [&](int index) { return ranked_entry(boxes, bounds, labels, winners[first + index]); });
    for (Word marks = stands ? tile.near(count, own) : 0; marks && stands;)
      stands = !(overlap(tile.entries[take_lowest(marks)].box, own.box).ratio > cut);
  }
  if (rank < stop) suppressed[rank] = !stands;
}
