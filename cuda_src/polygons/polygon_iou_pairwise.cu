// Every row against every quadrilateral. A row has CORNERS points: 4 for a quadrilateral and 9 for a set's hull, which
// give the IoU, or 1 for a point, which gives 1 if it is inside. As for boxes, a block takes a tile of 64 rows and
// each of its threads a column.
#include "box_tile.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    polygon_iou_pairwise(const FIRST_T* first, const SECOND_T* second, long long rows, long long columns,
                         bool over_first, FIRST_T* ious) {
  __shared__ Tile tile;
  const unsigned blocks_across = (columns + THREADS - 1) / THREADS;
  const long long top = (long long)(blockIdx.x / blocks_across) * WORD;
  const long long column = (long long)(blockIdx.x % blocks_across) * THREADS + threadIdx.x;
  const int count = min(rows - top, (long long)WORD);
  tile.fill(count, [&](int row) {
    const Shape shape = read_polygon<CORNERS>(first, top + row);
    return Entry{bounds_of(shape), shape, 0};
  });
  if (column >= columns) return;

  const Quadrilateral own = read_quadrilateral(second, column);
  ious += top * columns + column;
  for (int row = 0; row < count; ++row) ious[row * columns] = convert<FIRST_T>(0.f);
  for (Word marks = tile.near(count, Entry{bounds_of(own), {}, 0}); marks;) {
    const int row = take_lowest(marks);
    const Shape& shape = tile.entries[row].box;
    ious[row * columns] = convert<FIRST_T>(CORNERS == 1 ? is_inside(shape.at[0], own) : overlap(shape, own, over_first).ratio);
  }
}
