// The IoU of every row with every column. A block takes a tile of 64 rows and each of its threads a column,
// so that a warp's stores are contiguous. The grid has one axis, since the others stop at 65,535.
#include "box_tile.cuh"

template <class T> DEVICE Entry read_entry(const T* boxes, long long index, bool clockwise) {
  const Box box = read_box(boxes, index, clockwise);
  return {bounds_of(box), box, 0};
}

extern "C" __global__ void __launch_bounds__(THREADS)
    box_iou_pairwise(const FIRST_T* first, const SECOND_T* second, long long rows, long long columns, bool over_first,
                     bool clockwise, FIRST_T* ious) {
  __shared__ Tile tile;
  const unsigned blocks_across = (columns + THREADS - 1) / THREADS;
  const long long top = (long long)(blockIdx.x / blocks_across) * WORD;
  const long long column = (long long)(blockIdx.x % blocks_across) * THREADS + threadIdx.x;
  const int count = min(rows - top, (long long)WORD);
  tile.fill(count, [&](int row) { return read_entry(first, top + row, clockwise); });
  if (column >= columns) return;

  const Entry own = read_entry(second, column, clockwise);
  ious += top * columns + column;
  for (int row = 0; row < count; ++row) ious[row * columns] = convert<FIRST_T>(0.f);
  for (Word marks = tile.near(count, own); marks;) {
    const int row = take_lowest(marks);
    ious[row * columns] = convert<FIRST_T>(overlap(tile.entries[row].box, own.box, over_first).ratio);
  }
}
