#include "models/vae/vae_layers.h"

#include <algorithm>
#include <cmath>

#include "base/integers.h"

namespace temper::vae {
namespace {

// The most values in a matrix of patches or of scores. Products of the larger size fill any GPU.
int64_t chunk_values(const Backend& backend) { return int64_t{1} << (backend.info().is_cpu ? 23 : 26); }

// Along one axis, the input that an output reads at tap 0, 1 or 2. It may be one beyond either end.
int64_t source_of(Resampling resampling, int64_t position, int64_t tap) {
  if (resampling == Resampling::kHalve) return 2 * position + tap;
  return resampling == Resampling::kDouble ? (position + tap + 1) / 2 - 1 : position + tap - 1;
}

// A convolution works on strips of whole rows. The input rows of a strip are copied below one pixel of zeros,
// so the same index turns every strip into a matrix of patches. Strips start on even rows.
std::vector<int32_t> patch_index(Resampling resampling, int64_t input_width, Size strip) {
  std::vector<int32_t> index(strip.area() * Convolution::kTaps);
  int32_t* next = index.data();
  for (int64_t y = 0; y < strip.height; ++y) {
    for (int64_t x = 0; x < strip.width; ++x) {
      for (int64_t tap = 0; tap < Convolution::kTaps; ++tap) {
        const int64_t row = source_of(resampling, y, tap / 3) - source_of(resampling, 0, 0);
        const int64_t col = source_of(resampling, x, tap % 3);
        *next++ = static_cast<int32_t>(col < 0 || col == input_width ? 0 : 1 + row * input_width + col);
      }
    }
  }
  return index;
}

// Copies the image's rows from `first` to `last` into a strip, with zeros for the one below the image.
// The one above it is only in the first strip, which finds zeros there.
void fill_strip(Backend& backend, const Features& x, int64_t first, int64_t last, const Tensor& strip) {
  const int64_t width = x.size.width;
  const auto place = [&](int64_t row, int64_t rows) {
    return strip.slice_rows(1 + (row - first) * width, rows * width).slice_cols(0, x.values.cols);
  };
  const int64_t top = std::max<int64_t>(first, 0), rows = std::min(last + 1, x.size.height) - top;
  backend.run(ops::Copy{x.values.slice_rows(top * width, rows * width), place(top, rows)});
  if (last == x.size.height) backend.run(ops::Clear{place(last, 1)});
}

}  // namespace

void Affine::apply(Backend& backend, const Tensor& x, const Tensor& out, bool accumulate) const {
  backend.run(ops::Matmul{.a = x, .b = weight, .out = out, .accumulate = accumulate});
  backend.run(ops::ScaleBiasCap{out, bias});
}

Tensor Affine::operator()(Backend& backend, const Tensor& x) const {
  Tensor out = backend.scratch(x.type, x.rows, weight.rows);
  apply(backend, x, out);
  return out;
}

void Convolution::apply(Backend& backend, const Features& x, const Features& out, bool accumulate) const {
  const int64_t depth = product.weight.cols, width = out.size.width;
  const int64_t strips = ceil_div(out.size.area() * depth, chunk_values(backend));
  const int64_t step = std::min(out.size.height, round_up(ceil_div(out.size.height, strips), 2));
  const int64_t input_rows = source_of(resampling, step - 1, 2) - source_of(resampling, 0, 0) + 1;

  const Tensor index = backend.scratch(DType::kI32, 1, step * width * kTaps);
  if (!backend.in_dry_run()) backend.write(index, patch_index(resampling, x.size.width, {width, step}));
  const Tensor strip = backend.scratch(x.values.type, 1 + input_rows * x.size.width, depth / kTaps);
  backend.run(ops::Clear{strip});
  const Tensor taps = backend.scratch(x.values.type, index.cols, depth / kTaps);

  for (int64_t y = 0; y < out.size.height; y += step) {
    const int64_t rows = std::min(step, out.size.height - y), pixels = rows * width;
    fill_strip(backend, x, source_of(resampling, y, 0), source_of(resampling, y + rows - 1, 2), strip);
    backend.run(
        ops::GatherRows{strip, index.slice_cols(0, pixels * kTaps), taps.slice_rows(0, pixels * kTaps)});
    const Tensor patches{taps.buffer, taps.offset, taps.type, pixels, depth, depth};
    product.apply(backend, patches, out.values.slice_rows(y * width, pixels), accumulate);
  }
}

Features Convolution::operator()(Backend& backend, const Features& x, std::optional<DType> type) const {
  Size size = x.size;
  if (resampling == Resampling::kHalve) size = {size.width / 2, size.height / 2};
  if (resampling == Resampling::kDouble) size = {size.width * 2, size.height * 2};
  Features out{backend.scratch(type.value_or(x.values.type), size.area(), product.weight.rows), size};
  apply(backend, x, out);
  return out;
}

Features Normalisation::operator()(Backend& backend, const Features& x) const {
  constexpr float kEpsilon = 1e-6F;
  Features out{backend.scratch(x.values.type, x.values.rows, x.values.cols), x.size};
  backend.run(ops::GroupNorm{x.values, weight, bias, out.values, groups, kEpsilon, silu});
  return out;
}

Features ResidualBlock::operator()(Backend& backend, Features x) const {
  Features branch = norm1(backend, x);
  if (shortcut) x.values = (*shortcut)(backend, x.values);
  branch = conv1(backend, branch);
  branch = norm2(backend, branch);
  conv2.apply(backend, branch, x, /*accumulate=*/true);
  return x;
}

Features AttentionBlock::operator()(Backend& backend, Features x) const {
  const Tensor normed = norm(backend, x).values;
  const Tensor queries = q(backend, normed), keys = k(backend, normed), values = v(backend, normed);
  const int64_t pixels = normed.rows;
  const int64_t step = ceil_div(pixels, ceil_div(pixels * pixels, chunk_values(backend)));
  for (int64_t first = 0; first < pixels; first += step) {
    const int64_t count = std::min(step, pixels - first);
    const Tensor scores = backend.scratch(DType::kF32, count, pixels);
    const Tensor weights = backend.scratch(normed.type, count, pixels);
    backend.run(ops::Matmul{.a = queries.slice_rows(first, count),
                            .b = keys,
                            .out = scores,
                            .scale = 1 / std::sqrt(static_cast<float>(normed.cols))});
    backend.run(ops::Softmax{.x = scores, .out = weights});
    backend.run(ops::Matmul{
        .layout = ops::Layout::kNN, .a = weights, .b = values, .out = normed.slice_rows(first, count)});
  }
  out.apply(backend, normed, x.values, /*accumulate=*/true);
  return x;
}

}  // namespace temper::vae
