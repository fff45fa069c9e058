// Thrust's pointers, vectors, iterators and functors. In a user's source, `thrust` is reworded to this namespace.
#pragma once
#include <rtkernels/algorithms/steps.h>

#include <vector>

namespace rtkernels_thrust {
using std::distance, std::get, std::make_pair, std::make_tuple, std::max, std::min, std::pair, std::swap, std::tie,
    std::tuple;
using std::divides, std::equal_to, std::greater, std::greater_equal, std::less, std::less_equal, std::minus;
using std::multiplies, std::not_equal_to, std::plus;
template <class = void> using minimum = rtkernels::steps::Min;
template <class = void> using maximum = rtkernels::steps::Max;
template <class = void> struct identity {
  template <class T> T operator()(T x) const { return x; }
};
template <class, class> struct unary_function {};
template <class, class, class> struct binary_function {};
template <class T> using host_vector = std::vector<T>;

// What each of our iterators derives from. `Self` has `moved(steps)`, and a `position` that grows by one a step.
template <class Self> struct Iterator {
  const Self& self() const { return static_cast<const Self&>(*this); }
  decltype(auto) operator*() const { return self()[0]; }
  Self operator+(ptrdiff_t steps) const { return self().moved(steps); }
  Self operator-(ptrdiff_t steps) const { return self().moved(-steps); }
  Self& operator+=(ptrdiff_t steps) { return static_cast<Self&>(*this) = *this + steps; }
  Self& operator++() { return *this += 1; }
  ptrdiff_t operator-(const Iterator& other) const { return self().position() - other.self().position(); }
  bool operator==(const Iterator& other) const { return !(*this - other); }
  bool operator!=(const Iterator& other) const { return *this - other; }
};

// An item on the device, as host code reads and writes it.
template <class T> struct device_reference {
  T* place;
  operator std::remove_const_t<T>() const { return rtkernels::steps::downloaded(place); }
  void operator=(T item) const { cudaMemcpy(place, &item, sizeof(T)); }
  void operator=(const device_reference& other) const { *this = T(other); }
  T* operator&() const { return place; }
};
template <class T> struct device_ptr : Iterator<device_ptr<T>> {
  T* place;
  device_ptr(T* place = nullptr) : place(place) {}
  template <class U> device_ptr(device_ptr<U> other) : place(other.place) {}
  T* get() const { return place; }
  T* position() const { return place; }
  device_ptr moved(ptrdiff_t steps) const { return place + steps; }
  device_reference<T> operator[](ptrdiff_t i) const { return {place + i}; }
};
template <class T> device_ptr<T> device_pointer_cast(T* place) { return place; }
template <class T> T* raw_pointer_cast(device_ptr<T> pointer) { return pointer.place; }
template <class T> T* raw_pointer_cast(T* place) { return place; }

// The same iterator, as a kernel uses it.
template <class I> I raw(I iterator) { return iterator; }
template <class T> T* raw(device_ptr<T> pointer) { return pointer.place; }
template <class I> using Raw = decltype(raw(std::declval<I>()));
template <class I> constexpr bool is_on_host = std::is_pointer_v<I>;

template <class T> struct counting_iterator : Iterator<counting_iterator<T>> {
  T first;
  counting_iterator(T first = 0) : first(first) {}
  ptrdiff_t position() const { return first; }
  counting_iterator moved(ptrdiff_t steps) const { return T(first + steps); }
  T operator[](ptrdiff_t i) const { return first + i; }
};
template <class T> counting_iterator<T> make_counting_iterator(T first) { return first; }

template <class T> struct constant_iterator : Iterator<constant_iterator<T>> {
  T item;
  ptrdiff_t steps;
  constant_iterator(T item, ptrdiff_t steps = 0) : item(item), steps(steps) {}
  ptrdiff_t position() const { return steps; }
  constant_iterator moved(ptrdiff_t more) const { return {item, steps + more}; }
  T operator[](ptrdiff_t) const { return item; }
};
template <class T> constant_iterator<T> make_constant_iterator(T item) { return item; }
struct Discarded {
  template <class T> void operator=(const T&) const {}
};
inline constant_iterator<Discarded> make_discard_iterator() { return Discarded(); }

template <class F, class I> struct transform_iterator : Iterator<transform_iterator<F, I>> {
  Raw<I> items;
  F f;
  transform_iterator(I items, F f) : items(raw(items)), f(f) {}
  Raw<I> position() const { return items; }
  transform_iterator moved(ptrdiff_t steps) const { return {items + steps, f}; }
  decltype(auto) operator[](ptrdiff_t i) const { return F(f)(items[i]); }
};
template <class I, class F> transform_iterator<F, I> make_transform_iterator(I items, F f) { return {items, f}; }
template <class I, class J> auto make_permutation_iterator(I items, J indices) {
  return make_transform_iterator(indices, [items = raw(items)](ptrdiff_t i) -> decltype(auto) { return items[i]; });
}

template <class Tuple> struct zip_iterator;
template <class... I> struct zip_iterator<tuple<I...>> : Iterator<zip_iterator<tuple<I...>>> {
  tuple<Raw<I>...> all;
  zip_iterator(Raw<I>... each) : all(each...) {}
  auto position() const { return get<0>(all); }
  zip_iterator moved(ptrdiff_t steps) const {
    return std::apply([=](auto... each) { return zip_iterator(each + steps...); }, all);
  }
  auto operator[](ptrdiff_t i) const {
    return std::apply([=](auto... each) { return tuple<decltype(each[i])...>(each[i]...); }, all);
  }
};
template <class... I> zip_iterator<tuple<I...>> make_zip_iterator(I... each) { return {raw(each)...}; }
template <class... I> auto make_zip_iterator(tuple<I...> all) {
  return std::apply([](I... each) { return zip_iterator<tuple<I...>>(raw(each)...); }, all);
}

template <class T> class device_vector {
  T* items_ = nullptr;
  size_t size_ = 0;

 public:
  using value_type = T;
  using iterator = device_ptr<T>;
  device_vector() {}
  explicit device_vector(size_t size, T item = T()) { resize(size, item); }
  template <class I, class = decltype(std::declval<I>()[0])> device_vector(I first, I last) : size_(last - first) {
    cudaMalloc(&items_, size_ * sizeof(T));
    if constexpr (is_on_host<I>) cudaMemcpy(items_, std::vector<T>(first, last).data(), size_ * sizeof(T));
    else rtkernels::steps::each(size_, [from = raw(first), to = items_](int64_t i) { to[i] = from[i]; });
  }
  device_vector(const std::vector<T>& other) : device_vector(other.begin(), other.end()) {}
  device_vector(const device_vector& other) : device_vector(other.begin(), other.end()) {}
  ~device_vector() { cudaFree(items_); }
  device_vector& operator=(device_vector other) { return swap(other), *this; }
  void swap(device_vector& other) { std::swap(items_, other.items_), std::swap(size_, other.size_); }
  operator std::vector<T>() const {
    std::vector<T> copy(size_);
    return cudaMemcpy(copy.data(), items_, size_ * sizeof(T)), copy;
  }

  size_t size() const { return size_; }
  bool empty() const { return !size_; }
  iterator data() const { return items_; }
  iterator begin() const { return items_; }
  iterator end() const { return items_ + size_; }
  device_reference<T> operator[](size_t i) const { return {items_ + i}; }
  device_reference<T> front() const { return {items_}; }
  device_reference<T> back() const { return {items_ + size_ - 1}; }
  void clear() { resize(0); }
  __noinline__ void resize(size_t size, T item = T()) {
    rtkernels::steps::Scratch<T> moved(size,
                                       [=, old = items_, kept = size_](size_t i) { return i < kept ? old[i] : item; });
    std::swap(items_, moved.items), size_ = size;
  }
};
}  // namespace rtkernels_thrust
