// Kernels of the kinds that vision extensions ship, written for a GPU with no thought of a CPU.

// A thread for each centre, which lists the first points within the radius.
extern "C" __global__ void ball_query(const float* points, const float* centres, int* found, int n, int m,
                                      int most, float radius) {
  const int image = blockIdx.y, centre = blockIdx.x * blockDim.x + threadIdx.x;
  if (centre >= m) return;
  points += image * n * 3, centres += (image * m + centre) * 3, found += (image * m + centre) * most;
  const float x = centres[0], y = centres[1], z = centres[2];
  int count = 0;
  for (int k = 0; k < n; ++k) {
    const float dx = points[3 * k] - x, dy = points[3 * k + 1] - y, dz = points[3 * k + 2] - z;
    if (dx * dx + dy * dy + dz * dz < radius * radius) {
      found[count] = k;
      if (++count == most) break;
    }
  }
}

// A thread for each element of the image, which it adds to the four pixels around where its flow leads.
extern "C" __global__ void splat(const float* image, const float* flow, float* out, int channels, int height,
                                 int width) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= channels * height * width) return;
  const int x = index % width, y = index / width % height, c = index / width / height;
  const float to_x = x + flow[y * width + x], to_y = y + flow[(height + y) * width + x];
  const int left = floorf(to_x), top = floorf(to_y);
  for (int row = top; row <= top + 1; ++row)
    for (int column = left; column <= left + 1; ++column)
      if (row >= 0 && row < height && column >= 0 && column < width)
        atomicAdd(out + (c * height + row) * width + column,
                  image[index] * (1 - fabsf(to_x - column)) * (1 - fabsf(to_y - row)));
}

// A thread for each pixel and each of its 9 x 9 displacements.
extern "C" __global__ void correlation(const float* a, const float* b, float* out, int channels, int height,
                                       int width) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= 81 * height * width) return;
  const int x = index % width, y = index / width % height, shift = index / width / height;
  const int other_x = x + shift % 9 - 4, other_y = y + shift / 9 - 4;
  float sum = 0;
  if (other_x >= 0 && other_x < width && other_y >= 0 && other_y < height)
    for (int c = 0; c < channels; ++c)
      sum += a[(c * height + y) * width + x] * b[(c * height + other_y) * width + other_x];
  out[index] = sum;
}

// Squared distances between rows, by tiles of 16 x 16 in shared memory.
extern "C" __global__ void tiled_distance(const float* a, const float* b, float* out, int n, int depth) {
  __shared__ float of_a[16][16], of_b[16][17];
  const int tx = threadIdx.x, ty = threadIdx.y, row = blockIdx.y * 16 + ty, column = blockIdx.x * 16 + tx;
  float sum = 0;
  for (int first = 0; first < depth; first += 16) {
    of_a[ty][tx] = a[row * depth + first + tx];
    of_b[tx][ty] = b[(blockIdx.x * 16 + ty) * depth + first + tx];
    __syncthreads();
    for (int k = 0; k < 16; ++k) {
      const float difference = of_a[ty][k] - of_b[k][tx];
      sum += difference * difference;
    }
    __syncthreads();
  }
  out[row * n + column] = sum;
}

// A warp for each row.
extern "C" __global__ void softmax(const float* x, float* y, int columns) {
  const int row = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
  x += row * columns, y += row * columns;
  float top = -1e30f, sum = 0;
  for (int k = lane; k < columns; k += 32) top = fmaxf(top, x[k]);
  for (int step = 16; step; step /= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, step));
  for (int k = lane; k < columns; k += 32) sum += y[k] = expf(x[k] - top);
  for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  for (int k = lane; k < columns; k += 32) y[k] /= sum;
}

// A block of 1,024 threads for each cloud, with a tree of barriers for each pick.
extern "C" __global__ void farthest_points(const float* points, float* nearest, int* picked, int n, int m) {
  __shared__ float distances[1024];
  __shared__ int indices[1024];
  const int own = threadIdx.x;
  points += blockIdx.x * n * 3, nearest += blockIdx.x * n, picked += blockIdx.x * m;
  int last = 0;
  for (int pick = 1; pick < m; ++pick) {
    const float x = points[3 * last], y = points[3 * last + 1], z = points[3 * last + 2];
    float best = -1;
    int best_index = 0;
    for (int k = own; k < n; k += 1024) {
      const float dx = points[3 * k] - x, dy = points[3 * k + 1] - y, dz = points[3 * k + 2] - z;
      const float distance = nearest[k] = fminf(nearest[k], dx * dx + dy * dy + dz * dz);
      if (distance > best) best = distance, best_index = k;
    }
    distances[own] = best, indices[own] = best_index;
    __syncthreads();
    for (int half = 512; half; half /= 2) {
      if (own < half && distances[own + half] > distances[own])
        distances[own] = distances[own + half], indices[own] = indices[own + half];
      __syncthreads();
    }
    last = indices[0];
    if (own == 0) picked[pick] = last;
    __syncthreads();
  }
}
