// NMS, the end of step 1: the boxes in order of score, ready for clipping. One thread takes one box, and finds
// its rank by merging the last runs. See nms_order.cuh.
#include "box_tile.cuh"
#include "nms_order.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    nms_sort(const BOX_T* dets, const LABEL_T* given_labels, const long long* keys, const long long* indices,
             long long count, long long run, bool clockwise, bool unbounded, double* boxes, float* bounds,
             long long* labels, long long* order, bool* suppressed) {
  const long long place = thread_in_grid();
  if (place >= count) return;
  const long long index = indices[place], rank = merged_place(keys, count, run, place);
#ifdef CORNERS
  const Shape box = reinterpret_cast<Shape*>(boxes)[rank] = read_polygon<CORNERS>(dets, index);
#else
  const Box box = read_box(dets, index, clockwise);
  reinterpret_cast<Box*>(boxes)[rank] = box;
#endif
  reinterpret_cast<Bounds*>(bounds)[rank] = unbounded ? Bounds{-infinity(), -infinity(), infinity(), infinity()} : bounds_of(box);
  labels[rank] = given_labels ? key(given_labels[index]) : 0;
  order[rank] = index;
  suppressed[place] = false;
}
