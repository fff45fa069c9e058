#include <thrust/device_vector.h>
#include <thrust/sort.h>
#include <torch/extension.h>

#include <cub/cub.cuh>

template <class Step> void with_scratch(Step step) {
  size_t bytes;
  step(nullptr, bytes);
  thrust::device_vector<char> scratch(bytes);
  step(thrust::raw_pointer_cast(scratch.data()), bytes);
}

std::vector<at::Tensor> with_cub(at::Tensor x, at::Tensor keys) {
  auto sums = at::empty_like(keys), peaks = at::empty_like(x), least = x.new_empty({});
  auto sorted = at::empty_like(keys), moved = at::empty_like(x), down = at::empty_like(x);
  float* in = x.data_ptr<float>();
  int *key = keys.data_ptr<int>(), n = x.numel();
  with_scratch([&](void* s, size_t& b) { cub::DeviceScan::ExclusiveSum(s, b, key, sums.data_ptr<int>(), n); });
  with_scratch([&](void* s, size_t& b) { cub::DeviceScan::InclusiveScan(s, b, in, peaks.data_ptr<float>(), cub::Max(), n); });
  with_scratch([&](void* s, size_t& b) { cub::DeviceReduce::Min(s, b, in, least.data_ptr<float>(), n); });
  with_scratch([&](void* s, size_t& b) {
    cub::DeviceRadixSort::SortPairs(s, b, key, sorted.data_ptr<int>(), in, moved.data_ptr<float>(), n, 1, 4);
  });
  with_scratch([&](void* s, size_t& b) { cub::DeviceRadixSort::SortKeysDescending(s, b, in, down.data_ptr<float>(), n); });
  return {sums, peaks, least, sorted, moved, down};
}

auto with_thrust(std::vector<int> given) {
  thrust::device_vector<int> keys(given), places(given.size()), unique(given.size()), totals(given.size());
  thrust::sequence(places.begin(), places.end());
  int largest = thrust::max_element(keys.begin(), keys.end()) - keys.begin();
  thrust::stable_sort_by_key(keys.begin(), keys.end(), places.begin(), [] __device__(int a, int b) { return abs(a) < abs(b); });
  std::vector<int> order = places;
  auto pairs = thrust::make_zip_iterator(thrust::make_tuple(keys.begin(), places.begin()));
  thrust::for_each(pairs, pairs + keys.size(), [](auto both) { thrust::get<0>(both) = abs(thrust::get<0>(both)); });
  auto ends = thrust::reduce_by_key(thrust::device, keys.begin(), keys.end(), places.begin(), unique.begin(), totals.begin());
  totals.resize(ends.second - totals.begin());
  keys.resize(thrust::unique(thrust::cuda::par.on(0), keys.begin(), keys.end()) - keys.begin());
  return std::make_tuple(largest, order, std::vector<int>(keys), std::vector<int>(totals), int(keys[1]));
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("with_cub", with_cub).def("with_thrust", with_thrust); }
