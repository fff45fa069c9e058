// NMS, step 2, for the chunk of ranks [start, stop): which later boxes of the chunk each box would suppress.
// A block takes a tile of 64 columns, and each of its threads makes one row's word. Words left of the diagonal
// are never read.
#include "box_tile.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    nms_mask(const double* boxes, const float* bounds, const long long* labels, double cut, long long start,
             long long stop, const bool* suppressed, long long* mask) {
  __shared__ Tile tile;
  const long long left = start + blockIdx.y * WORD, row = start + thread_in_grid();
  if (row - threadIdx.x >= left + WORD) return;
  const int count = min(stop - left, (long long)WORD);
  tile.fill(count, [&](int column) {
    Entry entry = ranked_entry(boxes, bounds, labels, left + column);
    if (suppressed[left + column]) entry.bounds.left = not_a_number();
    return entry;
  });
  if (row >= stop || row >= left + WORD) return;

  Word losers = 0;
  if (!suppressed[row]) {
    const Entry own = ranked_entry(boxes, bounds, labels, row);
    const Word later = row < left ? ~Word(0) : ~Word(1) << (row - left);
    for (Word marks = tile.near(count, own) & later; marks;) {
      const int column = take_lowest(marks);
      if (overlap(own.box, tile.entries[column].box).ratio > cut) losers |= Word(1) << column;
    }
  }
  mask[(row - start) * CHUNK_WORDS + blockIdx.y] = losers;
}
