#include "backend/cpu/gemm.h"

#include <algorithm>

#include "backend/cpu/matrix.h"
#include "base/error.h"

#ifdef __APPLE__
#define ACCELERATE_NEW_LAPACK  // the older declarations are deprecated
#include <Accelerate/Accelerate.h>
#else
#include <dnnl.h>
// Declared here because clang's <omp.h> comes in packages of which only one version can be installed.
extern "C" void omp_set_num_threads(int threads);
#endif

namespace temper::cpu {
namespace {

bool is_transposed(const Matrix& m) { return m.col_step != 1; }
int64_t leading_dimension(const Matrix& m) {
  return is_transposed(m) ? m.col_step : std::max(m.row_step, m.cols);
}

void sgemm(const Product& p) {
  const float beta = p.accumulate ? 1 : 0;
#ifdef __APPLE__
  const auto order = [](const Matrix& m) { return is_transposed(m) ? CblasTrans : CblasNoTrans; };
  cblas_sgemm(CblasRowMajor, order(p.a), order(p.b), p.out.rows, p.out.cols, p.a.cols, p.scale, p.a.floats(0),
              leading_dimension(p.a), p.b.floats(0), leading_dimension(p.b), beta, p.out.floats(0),
              leading_dimension(p.out));
#else
  omp_set_num_threads(1);  // for this thread: our pool has already divided the work
  const auto order = [](const Matrix& m) { return is_transposed(m) ? 'T' : 'N'; };
  const dnnl_status_t status =
      dnnl_sgemm(order(p.a), order(p.b), p.out.rows, p.out.cols, p.a.cols, p.scale, p.a.floats(0),
                 leading_dimension(p.a), p.b.floats(0), leading_dimension(p.b), beta, p.out.floats(0),
                 leading_dimension(p.out));
  if (status != dnnl_success) fail("oneDNN's sgemm failed with status {}", static_cast<int>(status));
#endif
}

}  // namespace

bool blas_is_faster(const Product& product) {
#ifdef __APPLE__
  // Only Accelerate can reach the matrix unit. With few rows, widening b would cost more than that saves.
  return product.out.rows >= 16;
#else
  // gemm() reads a where it lies, which is slow when it is transposed. Otherwise the two run level, and
  // gemm() passes over b once rather than twice.
  return is_transposed(product.a);
#endif
}

void blas_gemm(const Product& p, PackedBlock& widened) {
  if (p.b.holds_floats()) return sgemm(p);
  for (int64_t col = 0; col < p.out.cols; col += PackedBlock::kCols) {
    const int64_t cols = std::min(PackedBlock::kCols, p.out.cols - col);
    for (int64_t k = 0; k < p.a.cols; k += PackedBlock::kDepth) {
      const int64_t depth = std::min(PackedBlock::kDepth, p.a.cols - k);
      sgemm({p.a.slice_cols(k, depth), decode(p.b.slice(k, col, depth, cols), widened.values.data()),
             p.out.slice_cols(col, cols), p.scale, p.accumulate || k > 0});
    }
  }
}

}  // namespace temper::cpu
