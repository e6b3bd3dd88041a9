#include "backend/cpu/blas.h"

#include <algorithm>

#include "base/error.h"

#include <dnnl.h>
#include <omp.h>

namespace temper::cpu {

void blas_gemm(const Product& p) {
  const auto transposed = [](const Matrix& m) { return m.col_step != 1; };
  const auto leading = [&](const Matrix& m) {
    return transposed(m) ? m.col_step : std::max(m.row_step, m.cols);
  };
  omp_set_num_threads(1);
  const dnnl_status_t status =
      dnnl_sgemm(transposed(p.a) ? 'T' : 'N', transposed(p.b) ? 'T' : 'N', p.out.rows, p.out.cols, p.a.cols,
                 p.scale, p.a.floats(0), leading(p.a), p.b.floats(0), leading(p.b), p.accumulate ? 1 : 0,
                 p.out.floats(0), leading(p.out));
  TEMPER_ASSERT(status == dnnl_success);
}

}  // namespace temper::cpu
