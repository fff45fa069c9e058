// Cards before sm_60 have no atomicAdd for doubles. A template gives way to a source's own overload.
#if __CUDA_ARCH__ < 600
template <class = void> __device__ double atomicAdd(double* sum, double term) {
  auto* bits = reinterpret_cast<unsigned long long*>(sum);
  // Bits are compared, since a NaN would never equal itself. The first guess is that the sum is still 0.
  for (unsigned long long guess = 0;;) {
    const double before = __longlong_as_double(guess);
    const unsigned long long found = atomicCAS(bits, guess, __double_as_longlong(before + term));
    if (found == guess) return before;
    guess = found;
  }
}
#endif
