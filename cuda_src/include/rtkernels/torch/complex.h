// c10::complex, for float and double. Its arithmetic is that of libcu++.
#pragma once
#include <rtkernels/torch/cuda.h>

#include <complex>

namespace at {
template <class T> struct alignas(2 * sizeof(T)) complex {
  using value_type = T;
  using Standard = std::complex<T>;
  T real_ = 0, imag_ = 0;
  constexpr complex() = default;
  constexpr complex(T real, T imag = 0) : real_(real), imag_(imag) {}
  template <class U> constexpr complex(const complex<U>& z) : real_(z.real_), imag_(z.imag_) {}
  constexpr complex(const Standard& z) : real_(z.real()), imag_(z.imag()) {}
  constexpr operator Standard() const { return {real_, imag_}; }
  constexpr T real() const { return real_; }
  constexpr T imag() const { return imag_; }
  void real(T part) { real_ = part; }
  void imag(T part) { imag_ = part; }

  friend complex operator-(complex z) { return {-z.real_, -z.imag_}; }
  friend complex operator+(complex a, complex b) { return {a.real_ + b.real_, a.imag_ + b.imag_}; }
  friend complex operator-(complex a, complex b) { return {a.real_ - b.real_, a.imag_ - b.imag_}; }
  friend complex operator*(complex a, complex b) {
    return {a.real_ * b.real_ - a.imag_ * b.imag_, a.real_ * b.imag_ + a.imag_ * b.real_};
  }
  friend complex operator*(complex z, T factor) { return {z.real_ * factor, z.imag_ * factor}; }
  friend complex operator*(T factor, complex z) { return z * factor; }
  friend complex operator/(complex a, complex b) { return Standard(a) / Standard(b); }
  friend complex operator/(complex z, T divisor) { return {z.real_ / divisor, z.imag_ / divisor}; }
  template <class U> complex& operator+=(U other) { return *this = *this + other; }
  template <class U> complex& operator-=(U other) { return *this = *this - other; }
  template <class U> complex& operator*=(U other) { return *this = *this * other; }
  template <class U> complex& operator/=(U other) { return *this = *this / other; }
  friend bool operator==(complex a, complex b) { return a.real_ == b.real_ && a.imag_ == b.imag_; }
  friend bool operator!=(complex a, complex b) { return !(a == b); }
};
}  // namespace at

namespace std {
#define RTKERNELS_OF_COMPLEX(Result, f) \
  template <class T> Result f(const at::complex<T>& z) { return ::cuda::std::f(complex<T>(z.real_, z.imag_)); }
RTKERNELS_OF_COMPLEX(T, real) RTKERNELS_OF_COMPLEX(T, imag) RTKERNELS_OF_COMPLEX(T, abs) RTKERNELS_OF_COMPLEX(T, arg)
RTKERNELS_OF_COMPLEX(T, norm) RTKERNELS_OF_COMPLEX(at::complex<T>, conj) RTKERNELS_OF_COMPLEX(at::complex<T>, exp)
RTKERNELS_OF_COMPLEX(at::complex<T>, log) RTKERNELS_OF_COMPLEX(at::complex<T>, sqrt)
RTKERNELS_OF_COMPLEX(at::complex<T>, sin) RTKERNELS_OF_COMPLEX(at::complex<T>, cos)
#undef RTKERNELS_OF_COMPLEX
}  // namespace std

template <class T> at::complex<T> gpuAtomicAdd(at::complex<T>* place, rtkernels::Same<at::complex<T>> z) {
  return {atomicAdd(&place->real_, z.real_), atomicAdd(&place->imag_, z.imag_)};
}
