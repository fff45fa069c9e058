// Thrust's common algorithms. On the device they are made of steps.h, and for host memory or within a kernel they
// are the C++ library's.
#pragma once
#include <rtkernels/algorithms/thrust_iterators.h>

#include <numeric>

namespace rtkernels_thrust {
struct Serial {};
struct Device {
  Device on(cudaStream_t) const { return {}; }
  template <class Allocator> Device operator()(const Allocator&) const { return {}; }
};
constexpr Serial host, seq;
constexpr Device device;
namespace cuda {
constexpr Device par, par_nosync;
}
namespace system {
namespace cuda = rtkernels_thrust::cuda;
}

// With no policy, a plain pointer is to host memory.
#define RTKERNELS_ANYWHERE(name)                                                                                 \
  template <class I, class... A, std::enable_if_t<!std::__is_one_of<I, Serial, Device>, int> = 0>                \
  auto name(I first, A... rest) {                                                                                \
    return rtkernels_thrust::name(std::conditional_t<is_on_host<I>, Serial, Device>(), first, rest...);          \
  }
#define RTKERNELS_SERIAL(name, as) \
  template <class... A> auto name(Serial, A... all) { return std::as(all...); }
#define RTKERNELS_POLICY class P, std::enable_if_t<std::__is_one_of<P, Serial, Device>, int> = 0
using rtkernels::steps::downloaded, rtkernels::steps::reader;
namespace steps = rtkernels::steps;
template <class I> using Item = steps::Item<Raw<I>>;

template <class F> void each(Device, int64_t count, F f) { steps::each(count, f); }
template <class F> void each(Serial, int64_t count, F f) {
  for (int64_t i = 0; i < count; ++i) f(i);
}

template <RTKERNELS_POLICY, class I, class F> I for_each(P where, I first, I last, F f) {
  return each(where, last - first, [f, in = raw(first)](int64_t i) mutable { f(in[i]); }), last;
}
template <RTKERNELS_POLICY, class I, class F> I for_each_n(P where, I first, int64_t count, F f) {
  return rtkernels_thrust::for_each(where, first, first + count, f);
}
template <RTKERNELS_POLICY, class O, class F> void tabulate(P where, O first, O last, F f) {
  each(where, last - first, [f, out = raw(first)](int64_t i) mutable { out[i] = f(i); });
}
template <RTKERNELS_POLICY, class O, class T> void fill(P where, O first, O last, T item) {
  tabulate(where, first, last, [item](int64_t) { return item; });
}
template <RTKERNELS_POLICY, class O, class T> O fill_n(P where, O first, int64_t count, T item) {
  return rtkernels_thrust::fill(where, first, first + count, item), first + count;
}
template <RTKERNELS_POLICY, class O, class T = int64_t>
void sequence(P where, O first, O last, T start = 0, T step = 1) {
  tabulate(where, first, last, [=](int64_t i) { return start + step * i; });
}
template <RTKERNELS_POLICY, class I, class O, class F> O transform(P where, I first, I last, O out, F f) {
  tabulate(where, out, out + (last - first), [f, in = raw(first)](int64_t i) mutable { return f(in[i]); });
  return out + (last - first);
}
template <RTKERNELS_POLICY, class I, class J, class O, class F>
O transform(P where, I first, I last, J other, O out, F f) {
  tabulate(where, out, out + (last - first),
           [f, a = raw(first), b = raw(other)](int64_t i) mutable { return f(a[i], b[i]); });
  return out + (last - first);
}
template <RTKERNELS_POLICY, class I, class O> O copy(P where, I first, I last, O out) {
  return rtkernels_thrust::transform(where, first, last, out, identity<>());
}
template <class I, class O> O copy(I first, I last, O out) {
  if constexpr (is_on_host<I> == is_on_host<O>) {
    return rtkernels_thrust::copy(std::conditional_t<is_on_host<I>, Serial, Device>(), first, last, out);
  } else {
    device_vector<Item<O>> staged(first, last);
    return cudaMemcpy(raw(out), staged.data().get(), staged.size() * sizeof(Item<O>)), out + (last - first);
  }
}
template <class I, class O> O copy_n(I first, int64_t count, O out) {
  return rtkernels_thrust::copy(first, first + count, out);
}
template <RTKERNELS_POLICY, class M, class I, class O> O gather(P where, M first, M last, I in, O out) {
  return rtkernels_thrust::transform(where, first, last, out, [in = raw(in)](int64_t i) { return in[i]; });
}
template <RTKERNELS_POLICY, class I, class M, class O> void scatter(P where, I first, I last, M places, O out) {
  each(where, last - first, [in = raw(first), at = raw(places), out = raw(out)](int64_t i) { out[at[i]] = in[i]; });
}

template <class I, class T = Item<I>, class Op = plus<>>
T reduce(Serial, I first, I last, T initial = T(), Op op = {}) {
  return std::accumulate(first, last, initial, op);
}
template <class I, class T = Item<I>, class Op = plus<>>
T reduce(Device, I first, I last, T initial = T(), Op op = {}) {
  return downloaded(steps::reduce<T>(last - first, reader(raw(first)), op, initial).items);
}
template <RTKERNELS_POLICY, class I, class F, class T, class Op>
T transform_reduce(P where, I first, I last, F f, T initial, Op op) {
  return reduce(where, make_transform_iterator(first, f), make_transform_iterator(last, f), initial, op);
}
template <RTKERNELS_POLICY, class I, class F> ptrdiff_t count_if(P where, I first, I last, F holds) {
  return transform_reduce(
      where, first, last, [holds](auto x) mutable { return bool(holds(x)); }, ptrdiff_t(0), plus<>());
}
template <RTKERNELS_POLICY, class I, class T> ptrdiff_t count(P where, I first, I last, T item) {
  return rtkernels_thrust::count_if(where, first, last, [item](auto x) { return x == item; });
}
template <RTKERNELS_POLICY, class I, class Less = less<>> I min_element(P where, I first, I last, Less before = {}) {
  auto better = [before, in = raw(first)](int64_t a, int64_t b) mutable {
    return before(in[max(a, b)], in[min(a, b)]) ? max(a, b) : min(a, b);
  };
  return first +
         reduce(where, counting_iterator<int64_t>(0), counting_iterator<int64_t>(last - first), int64_t(0), better);
}
template <RTKERNELS_POLICY, class I, class Less = less<>> I max_element(P where, I first, I last, Less before = {}) {
  return rtkernels_thrust::min_element(where, first, last, [before](auto a, auto b) mutable { return before(b, a); });
}

RTKERNELS_SERIAL(inclusive_scan, partial_sum)
template <class I, class O, class Op = plus<>> O inclusive_scan(Device, I first, I last, O out, Op op = {}) {
  return steps::store(last - first, steps::scan<Item<I>>(last - first, reader(raw(first)), op), raw(out)),
         out + (last - first);
}
template <class I, class O, class T = Item<I>, class Op = plus<>>
O exclusive_scan(Serial, I first, I last, O out, T total = T(), Op op = {}) {
  for (; first != last; ++first, ++out) *out = std::exchange(total, op(total, *first));
  return out;
}
template <class I, class O, class T = Item<I>, class Op = plus<>>
O exclusive_scan(Device, I first, I last, O out, T initial = T(), Op op = {}) {
  int64_t count = last - first;
  return steps::store(count, steps::exclusive_scan<T>(count, reader(raw(first)), op, initial), raw(out)), out + count;
}
template <class K, class V, class U, class O, class Same = equal_to<>, class Op = plus<>>
pair<U, O> reduce_by_key(Device, K first, K last, V values, U unique, O totals, Same same = {}, Op op = {}) {
  auto continues = [same, keys = raw(first)](int64_t i) { return Same(same)(keys[i - 1], keys[i]); };
  auto keep = [keys = raw(first), unique = raw(unique), totals = raw(totals)](
                  int64_t run, int64_t start, Item<V> total) { unique[run] = keys[start], totals[run] = total; };
  int64_t runs = downloaded(steps::reduce_runs<Item<V>>(last - first, continues, reader(raw(values)), op, keep).items);
  return {unique + runs, totals + runs};
}

template <class I, class Less> steps::Scratch<int64_t> order_of(int64_t count, I keys, Less before) {
  using T = steps::Item<I>;
  constexpr bool up = std::__is_one_of<Less, less<>, less<T>>, down = std::__is_one_of<Less, greater<>, greater<T>>;
  if constexpr (std::is_arithmetic_v<T> && (up || down))
    return steps::order_of_bits(count, [keys](int64_t i) { return steps::ordered_bits(keys[i]) ^ -uint64_t(down); });
  else
    return steps::order_by(count, [=](int64_t a, int64_t b) mutable { return before(T(keys[a]), T(keys[b])); });
}
RTKERNELS_SERIAL(sort, stable_sort)
template <class I, class Less = less<>> void sort(Device, I first, I last, Less before = {}) {
  steps::permute(last - first, order_of(last - first, raw(first), before), raw(first), raw(first));
}
template <class K, class V, class Less = less<>> void sort_by_key(Device, K first, K last, V values, Less before = {}) {
  auto order = order_of(last - first, raw(first), before);
  steps::permute(last - first, order, raw(first), raw(first)),
      steps::permute(last - first, order, raw(values), raw(values));
}
// By insertion, which suits the short arrays that a kernel sorts.
template <class K, class V, class Less = less<>> void sort_by_key(Serial, K keys, K last, V values, Less before = {}) {
  for (ptrdiff_t i = 1; i < last - keys; ++i)
    for (ptrdiff_t j = i; j > 0 && before(keys[j], keys[j - 1]); --j)
      swap(keys[j], keys[j - 1]), swap(values[j], values[j - 1]);
}

// `out` may be `in`.
template <class I, class O, class Chosen> O compact(I in, int64_t count, O out, Chosen chosen) {
  steps::Scratch<Item<I>> kept(count);
  auto keep = [in = raw(in), to = kept.items](int64_t i, int64_t place) { to[place] = in[i]; };
  count = downloaded(steps::select(count, chosen, keep).items);
  return steps::store(count, kept, raw(out)), out + count;
}
RTKERNELS_SERIAL(copy_if, copy_if) RTKERNELS_SERIAL(remove_if, remove_if) RTKERNELS_SERIAL(unique, unique)
template <class I, class S, class O, class F> O copy_if(Device, I first, I last, S stencil, O out, F holds) {
  return compact(first, last - first, out, [holds, stencil = raw(stencil)](int64_t i) { return F(holds)(stencil[i]); });
}
template <class I, class O, class F> O copy_if(Device, I first, I last, O out, F holds) {
  return rtkernels_thrust::copy_if(device, first, last, first, out, holds);
}
template <class I, class F> I remove_if(Device, I first, I last, F holds) {
  return compact(first, last - first, first, [holds, in = raw(first)](int64_t i) { return !F(holds)(in[i]); });
}
template <RTKERNELS_POLICY, class I, class T> I remove(P where, I first, I last, T item) {
  return rtkernels_thrust::remove_if(where, first, last, [item](auto x) { return x == item; });
}
template <class I, class Same = equal_to<>> I unique(Device, I first, I last, Same same = {}) {
  return compact(first, last - first, first,
                 [same, in = raw(first)](int64_t i) { return !i || !Same(same)(in[i - 1], in[i]); });
}
template <class K, class V, class Same = equal_to<>>
pair<K, V> unique_by_key(Device, K first, K last, V values, Same same = {}) {
  V end = compact(values, last - first, values,
                  [same, in = raw(first)](int64_t i) { return !i || !Same(same)(in[i - 1], in[i]); });
  return {rtkernels_thrust::unique(device, first, last, same), end};
}

#define RTKERNELS_SEARCH(name)                                                                                     \
  RTKERNELS_SERIAL(name, name)                                                                                     \
  template <class I, class J, class O> O name(Device, I first, I last, J wanted, J wanted_end, O out) {            \
    auto find = [a = raw(first), b = raw(last)](Item<J> item) { return std::name(a, b, item) - a; };               \
    return rtkernels_thrust::transform(device, wanted, wanted_end, out, find);                                     \
  }                                                                                                                \
  template <class I, class T> I name(Device, I first, I last, T item) {                                            \
    steps::Scratch<int64_t> place(1, [=, a = raw(first), b = raw(last)](int64_t) { return std::name(a, b, item) - a; }); \
    return first + downloaded(place.items);                                                                        \
  }
RTKERNELS_SEARCH(lower_bound)
RTKERNELS_SEARCH(upper_bound)

    RTKERNELS_ANYWHERE(for_each) RTKERNELS_ANYWHERE(for_each_n) RTKERNELS_ANYWHERE(tabulate) RTKERNELS_ANYWHERE(fill)
        RTKERNELS_ANYWHERE(fill_n) RTKERNELS_ANYWHERE(sequence) RTKERNELS_ANYWHERE(transform) RTKERNELS_ANYWHERE(gather)
            RTKERNELS_ANYWHERE(scatter) RTKERNELS_ANYWHERE(reduce) RTKERNELS_ANYWHERE(transform_reduce)
                RTKERNELS_ANYWHERE(count) RTKERNELS_ANYWHERE(count_if) RTKERNELS_ANYWHERE(min_element)
                    RTKERNELS_ANYWHERE(max_element) RTKERNELS_ANYWHERE(sort) RTKERNELS_ANYWHERE(inclusive_scan)
                        RTKERNELS_ANYWHERE(exclusive_scan) RTKERNELS_ANYWHERE(reduce_by_key)
                            RTKERNELS_ANYWHERE(sort_by_key) RTKERNELS_ANYWHERE(copy_if) RTKERNELS_ANYWHERE(remove_if)
                                RTKERNELS_ANYWHERE(remove) RTKERNELS_ANYWHERE(unique) RTKERNELS_ANYWHERE(unique_by_key)
                                    RTKERNELS_ANYWHERE(lower_bound)
                                        RTKERNELS_ANYWHERE(upper_bound) template <class... A>
                                        void stable_sort(A... all) {
  rtkernels_thrust::sort(all...);
}
template <class... A> void stable_sort_by_key(A... all) { rtkernels_thrust::sort_by_key(all...); }
#undef RTKERNELS_ANYWHERE
#undef RTKERNELS_SERIAL
#undef RTKERNELS_POLICY
#undef RTKERNELS_SEARCH
}  // namespace rtkernels_thrust
