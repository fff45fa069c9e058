// Rejecting distant pairs in float. A block keeps 64 boxes in shared memory. Each thread first marks those
// whose upright bounds meet its own box's, then clips just those: a warp's few costly pairs run side by side.
#include "box.cuh"

constexpr int WORD = 64;
using Word = unsigned long long;

struct alignas(16) Bounds { float left, top, right, bottom; };

// Bounds are NaN, which meets nothing, for a shape with no area. Rounding keeps order, so bounds that met still touch.
#ifdef CORNERS  // the same tiles serve polygons
#include "polygon_hull.cuh"
using Shape = Polygon<CORNERS>;

template <int N> DEVICE Bounds bounds_of(const Polygon<N>& polygon) {
  if (!(polygon.area() > 0)) return {not_a_number(), not_a_number(), not_a_number(), not_a_number()};
  const Extent found = polygon.extent();
  return {float(found.left), float(found.top), float(found.right), float(found.bottom)};
}
#else
using Shape = Box;

DEVICE Bounds bounds_of(const Box& box) {
  if (!(box.half_width > 0)) return {not_a_number(), not_a_number(), not_a_number(), not_a_number()};
  const Point reach = box.reach(box.cos, box.sin);
  const double x = times(reach.x, BOUNDS_SLACK), y = times(reach.y, BOUNDS_SLACK);
  return {float(box.x - x), float(box.y - y), float(box.x + x), float(box.y + y)};
}
#endif

struct Entry {
  Bounds bounds;
  Shape box;
  long long label;
};

struct Tile {
  Entry entries[WORD];

  // Every thread of the block calls it.
  template <class Read> DEVICE void fill(int count, Read read) {
    for (int index = threadIdx.x; index < count; index += THREADS) entries[index] = read(index);
    __syncthreads();
  }
  DEVICE Word near(int count, const Entry& own) const {
    Word marks = 0;
    for (int index = 0; index < count; ++index) {
      const Bounds other = entries[index].bounds;
      if (other.left <= own.bounds.right && other.top <= own.bounds.bottom && other.right >= own.bounds.left &&
          other.bottom >= own.bounds.top && entries[index].label == own.label)
        marks |= Word(1) << index;
    }
    return marks;
  }
};

DEVICE int take_lowest(Word& marks) {
  const int bit = __ffsll(marks) - 1;
  marks &= marks - 1;
  return bit;
}

// A box of NMS, from the arrays that nms_sort writes.
DEVICE Entry ranked_entry(const double* boxes, const float* bounds, const long long* labels, long long rank) {
  return {reinterpret_cast<const Bounds*>(bounds)[rank], reinterpret_cast<const Shape*>(boxes)[rank], labels[rank]};
}
