// What roi_lay_out.cu works out for roi_gather.cu: each box's lattice, and which pixels it may reach.
#include "roi_lattice.cuh"

static_assert(sizeof(Lattice) <= 8 * LATTICE_WORDS);

DEVICE int map_of(long long image, int level) { return int(image * LEVELS + level); }
DEVICE unsigned bit_of(long long image) { return 1u << image % 32; }

// How far from a pixel a sample that touches it can lie, with room for the rounding of its position.
DEVICE real reach_of(const Lattice& lattice) {
  if (REACH < 0) return infinity();
  return REACH + real(0x1p-20) * (fabs(lattice.x) + fabs(lattice.y) + lattice.width + lattice.height + 4 * REACH);
}
