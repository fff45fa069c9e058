// The few parallel steps from which cub.h and thrust.h make their algorithms.
//
// torch does the sums and sorts of plain numbers. For other types and operators, simple kernels do. Items are given
// as functions of their index, so any iterator will serve.
#pragma once
#include <rtkernels/torch/scalar_types.h>

#include <algorithm>
#include <tuple>

namespace rtkernels::steps {
template <class F> __global__ void for_each_index(int64_t count, F f) {
  if (int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; i < count) f(i);
}
template <class F> void each(int64_t count, F f) {
  if (count > 0) for_each_index<<<(count + 255) / 256, 256>>>(count, f);
}

template <class T> struct Scratch {
  T* items;
  explicit Scratch(int64_t count) { cudaMalloc(&items, count * sizeof(T)); }
  template <class Get> Scratch(int64_t count, Get get) : Scratch(count) {
    each(count, [get, to = items](int64_t i) { to[i] = get(i); });
  }
  Scratch(Scratch&& other) : items(std::exchange(other.items, nullptr)) {}
  ~Scratch() { cudaFree(items); }
  void swap(Scratch& other) { std::swap(items, other.items); }
};
template <class I> auto reader(I items) { return [items](int64_t i) { return items[i]; }; }
template <class T> struct Owned { using type = T; };
template <class... T> struct Owned<std::tuple<T...>> { using type = std::tuple<std::remove_cvref_t<T>...>; };
template <class I> using Item = typename Owned<std::remove_cvref_t<decltype(std::declval<I>()[0])>>::type;

template <class T, class O> void store(int64_t count, const Scratch<T>& from, O to) {
  each(count, [to, from = from.items](int64_t i) { to[i] = from[i]; });
}
template <class T> T downloaded(const T* item) {
  alignas(T) char bytes[sizeof(T)];
  return cudaMemcpy(bytes, item, sizeof(T)), *(T*)bytes;
}

// The first item of the result has it all.
template <class T, class Get, class Op> Scratch<T> reduce(int64_t count, Get get, Op op, T initial) {
  Scratch<T> sums(count + 1, [=](int64_t i) { return i ? T(get(i - 1)) : initial; });
  for (int64_t left = count + 1; left > 1;) {
    int64_t kept = (left + 31) / 32;
    each(kept, [=, items = sums.items](int64_t i) mutable {
      for (int64_t other = i + kept; other < left; other += kept) items[i] = op(items[i], items[other]);
    });
    left = kept;
  }
  return sums;
}

template <class Op> constexpr bool is_plus = false;
template <class T> constexpr bool is_plus<std::plus<T>> = true;

// Each item of the result includes its own.
template <class T, class Get, class Op> Scratch<T> scan(int64_t count, Get get, Op op) {
  Scratch<T> sums(count, get), next(count);
  if constexpr (is_plus<Op> && std::is_arithmetic_v<T> && sizeof(T) >= 4) {
    constexpr at::ScalarType type = at::CppTypeToScalarType<std::make_signed_t<T>>::value;
    if (count) ask("run_algorithm", "cumsum", int64_t(sums.items), int64_t(next.items), count, Value(type));
    return next;
  } else {
    for (int64_t step = 1; step < count; step *= 2, sums.swap(next))
      each(count, [=, from = sums.items, to = next.items](int64_t i) mutable {
        to[i] = i < step ? from[i] : T(op(from[i - step], from[i]));
      });
    return sums;
  }
}
template <class T, class Get, class Op> Scratch<T> exclusive_scan(int64_t count, Get get, Op op, T initial) {
  return scan<T>(count, [=](int64_t i) { return i ? T(get(i - 1)) : initial; }, op);
}

// Calls keep(i, place) for each chosen index, with the number of chosen ones before it. Gives that of them all.
template <class Chosen, class Keep> Scratch<int64_t> select(int64_t count, Chosen chosen, Keep keep) {
  auto places = exclusive_scan<int64_t>(count + 1, [=](int64_t i) { return bool(chosen(i)); }, std::plus<>(), 0);
  each(count, [keep, places = places.items](int64_t i) {
    if (places[i + 1] > places[i]) keep(i, places[i]);
  });
  return Scratch<int64_t>(1, reader(places.items + count));
}

// A number's bits, as an unsigned integer that sorts as the number does.
template <class T> uint64_t ordered_bits(T key) {
  uint64_t bits = 0, sign = uint64_t(1) << (8 * sizeof(T) - 1);
  if (key != T(0)) memcpy(&bits, &key, sizeof(T));
  if constexpr (std::is_integral_v<T>) return std::is_signed_v<T> ? bits ^ sign : bits;
  else return bits & sign ? ~bits & (2 * sign - 1) : bits | sign;
}
// The indices that sort those bits. Ties keep their order.
template <class Bits> Scratch<int64_t> order_of_bits(int64_t count, Bits bits) {
  Scratch<int64_t> keys(count, [bits](int64_t i) { return bits(i) ^ uint64_t(1) << 63; }), order(count);
  if (count) ask("run_algorithm", "argsort", int64_t(keys.items), int64_t(order.items), count, Value(at::kLong));
  return order;
}
// The same for any comparison. In each pass, every item finds its place in the run that its own merges with.
template <class Before> Scratch<int64_t> order_by(int64_t count, Before before) {
  Scratch<int64_t> order(count, [](int64_t i) { return i; }), next(count);
  for (int64_t run = 1; run < count; run *= 2, order.swap(next))
    each(count, [=, from = order.items, to = next.items](int64_t i) mutable {
      int64_t start = i - i % (2 * run), own = from[i];
      bool is_left = i - start < run;
      int64_t* first = from + std::min(is_left ? start + run : start, count);
      int64_t* last = from + std::min(is_left ? start + 2 * run : start + run, count);
      auto precedes = [&](int64_t other) { return is_left ? before(other, own) : !before(own, other); };
      to[start + i % run + (std::partition_point(first, last, precedes) - first)] = own;
    });
  return order;
}
// `to` may be `from`.
template <class I, class O> void permute(int64_t count, const Scratch<int64_t>& order, I from, O to) {
  store(count, Scratch<Item<I>>(count, [from, order = order.items](int64_t i) { return from[order[i]]; }), to);
}

// Calls keep(run, first index, total) for each run of items of which `continues(i)` says that they follow on.
template <class T, class Continues, class Get, class Op, class Keep>
Scratch<int64_t> reduce_runs(int64_t count, Continues continues, Get get, Op op, Keep keep) {
  struct Run {
    int64_t first;
    T total;
  };
  auto alone = [=](int64_t i) { return Run{i && continues(i) ? -1 : i, T(get(i))}; };
  auto joined = [op](Run a, Run b) mutable { return b.first >= 0 ? b : Run{a.first, T(op(a.total, b.total))}; };
  auto runs = scan<Run>(count, alone, joined);
  auto is_last = [=](int64_t i) { return i == count - 1 || !continues(i + 1); };
  return select(count, is_last,
                [keep, runs = runs.items](int64_t i, int64_t run) { keep(run, runs[i].first, runs[i].total); });
}

struct Min {
  template <class A, class B> auto operator()(const A& a, const B& b) const { return b < a ? b : a; }
};
struct Max {
  template <class A, class B> auto operator()(const A& a, const B& b) const { return a < b ? b : a; }
};
}  // namespace rtkernels::steps
