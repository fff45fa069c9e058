// [N, rows, columns] to [N, columns, rows], converting. A block of 32 x 8 threads turns a 32 x 32 tile
// in shared memory, so that both its reads and its writes are coalesced.
#include "common.cuh"

extern "C" __global__ void __launch_bounds__(256) transpose(TO_T* __restrict__ to, const FROM_T* __restrict__ from,
                                                            int rows, int columns) {
  __shared__ decltype(widen(FROM_T())) tile[32][33];  // the odd length spreads a column over all banks
  const unsigned row_tiles = (rows + 31u) / 32, column_tiles = (columns + 31u) / 32;
  const unsigned top = blockIdx.x / column_tiles % row_tiles * 32, left = blockIdx.x % column_tiles * 32;
  const long long start = (long long)(blockIdx.x / column_tiles / row_tiles) * rows * columns;
#pragma unroll
  for (int step = 0; step < 32; step += 8) {
    const unsigned row = top + step + threadIdx.y, column = left + threadIdx.x;
    if (row < rows && column < columns)
      tile[step + threadIdx.y][threadIdx.x] = widen(from[start + (long long)row * columns + column]);
  }
  __syncthreads();
#pragma unroll
  for (int step = 0; step < 32; step += 8) {
    const unsigned row = top + threadIdx.x, column = left + step + threadIdx.y;
    if (row < rows && column < columns)
      to[start + (long long)column * rows + row] = convert<TO_T>(tile[threadIdx.x][step + threadIdx.y]);
  }
}
