// The matrix products of cuBLAS and of THC, which torch does. Matrices are by columns.
#pragma once
#include <rtkernels/torch/cuda.h>

using cublasHandle_t = struct cublasContext*;
enum cublasStatus_t { CUBLAS_STATUS_SUCCESS };
enum cublasOperation_t { CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_OP_C };
inline cublasStatus_t cublasCreate(cublasHandle_t* handle) { return *handle = nullptr, CUBLAS_STATUS_SUCCESS; }
inline cublasStatus_t cublasDestroy(cublasHandle_t) { return CUBLAS_STATUS_SUCCESS; }
inline cublasStatus_t cublasSetStream(cublasHandle_t, cudaStream_t) { return CUBLAS_STATUS_SUCCESS; }
namespace at::cuda {
inline cublasHandle_t getCurrentCUDABlasHandle() { return nullptr; }
}
#define TORCH_CUDABLAS_CHECK(call) (void)(call)

namespace rtkernels {
template <class T> struct Matrices {
  const T* items;
  bool transposed;
  int64_t leading, step = 0;  // between columns, and between matrices
  at::Tensor view(int64_t count, int64_t rows, int64_t columns) const {
    int64_t down = transposed ? leading : 1, across = transposed ? 1 : leading;
    return at::from_blob((void*)items, {count, rows, columns}, {step, down, across}, at::dtype<T>().device(at::kCUDA));
  }
};
template <class T> __noinline__ cublasStatus_t multiply(int64_t count, int64_t m, int64_t n, int64_t k, T alpha,
                                                        Matrices<T> a, Matrices<T> b, T beta, Matrices<T> c) {
  ask("method", "baddbmm_", c.view(count, m, n), a.view(count, m, k), b.view(count, k, n), beta, alpha);
  return CUBLAS_STATUS_SUCCESS;
}
inline bool transposes(char letter) { return letter != 'n' && letter != 'N'; }
}  // namespace rtkernels

#define RTKERNELS_PRODUCTS(T, S)                                                                                      \
  inline cublasStatus_t cublas##S##gemmStridedBatched(                                                                \
      cublasHandle_t, cublasOperation_t ta, cublasOperation_t tb, int m, int n, int k, const T* alpha, const T* a,    \
      int lda, int64_t sa, const T* b, int ldb, int64_t sb, const T* beta, T* c, int ldc, int64_t sc, int count) {    \
    return rtkernels::multiply<T>(count, m, n, k, *alpha, {a, bool(ta), lda, sa}, {b, bool(tb), ldb, sb}, *beta,      \
                                  {c, false, ldc, sc});                                                               \
  }                                                                                                                   \
  inline cublasStatus_t cublas##S##gemm(cublasHandle_t, cublasOperation_t ta, cublasOperation_t tb, int m, int n,     \
                                        int k, const T* alpha, const T* a, int lda, const T* b, int ldb,              \
                                        const T* beta, T* c, int ldc) {                                               \
    return cublas##S##gemmStridedBatched(nullptr, ta, tb, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta, c, ldc, 0, 1);  \
  }                                                                                                                   \
  inline void THCudaBlas_##S##gemm(THCState*, char ta, char tb, int64_t m, int64_t n, int64_t k, T alpha, const T* a, \
                                   int64_t lda, const T* b, int64_t ldb, T beta, T* c, int64_t ldc) {                 \
    using rtkernels::transposes;                                                                                      \
    rtkernels::multiply<T>(1, m, n, k, alpha, {a, transposes(ta), lda}, {b, transposes(tb), ldb}, beta,               \
                           {c, false, ldc});                                                                          \
  }                                                                                                                   \
  inline void THCudaBlas_##S##gemv(THCState*, char ta, int64_t m, int64_t n, T alpha, const T* a, int64_t lda,        \
                                   const T* x, int64_t x_step, T beta, T* y, int64_t y_step) {                        \
    bool t = rtkernels::transposes(ta);                                                                               \
    rtkernels::multiply<T>(1, t ? n : m, 1, t ? m : n, alpha, {a, t, lda}, {x, true, x_step}, beta,                   \
                           {y, true, y_step});                                                                        \
  }                                                                                                                   \
  inline void THCudaBlas_##S##gemmBatched(THCState*, char ta, char tb, int64_t m, int64_t n, int64_t k, T alpha,      \
                                          const T* a[], int64_t lda, const T* b[], int64_t ldb, T beta, T* c[],       \
                                          int64_t ldc, int64_t count) {                                               \
    for (int64_t i = 0; i < count; ++i) {                                                                             \
      T* at[3];                                                                                                       \
      cudaMemcpy(at, a + i, sizeof(T*)), cudaMemcpy(at + 1, b + i, sizeof(T*)), cudaMemcpy(at + 2, c + i, sizeof(T*)); \
      THCudaBlas_##S##gemm(nullptr, ta, tb, m, n, k, alpha, at[0], lda, at[1], ldb, beta, at[2], ldc);                \
    }                                                                                                                 \
  }
RTKERNELS_PRODUCTS(float, S)
RTKERNELS_PRODUCTS(double, D)
#undef RTKERNELS_PRODUCTS

// A matrix is viewed where it lies, so the same serve for the CPU.
#define THFloatBlas_gemm(...) THCudaBlas_Sgemm(nullptr, __VA_ARGS__)
#define THFloatBlas_gemv(...) THCudaBlas_Sgemv(nullptr, __VA_ARGS__)
#define THDoubleBlas_gemm(...) THCudaBlas_Dgemm(nullptr, __VA_ARGS__)
#define THDoubleBlas_gemv(...) THCudaBlas_Dgemv(nullptr, __VA_ARGS__)
