#include "backend/backend.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/integers.h"
#include "base/scope_exit.h"
#include "base/stopwatch.h"

namespace temper {
namespace {

// Conversions pass through a host buffer of about this size, so that a large weight is never held twice.
constexpr int64_t kStagingBytes = 16 * kMiB;

bool is_dense(const Tensor& tensor) { return tensor.rows == 1 || tensor.stride == tensor.cols; }

// Calls visit(piece, first element) for blocks of whole rows that together make up `tensor`.
template <class Visit>
void for_each_piece(const Tensor& tensor, Visit visit) {
  const int64_t step = std::max<int64_t>(1, kStagingBytes / (tensor.stride * size_of(tensor.type)));
  for (int64_t row = 0; row < tensor.rows; row += step) {
    visit(tensor.slice_rows(row, std::min(step, tensor.rows - row)), row * tensor.cols);
  }
}

// A matrix as backends lay it out, with no memory yet.
Tensor shape_of(DType type, int64_t rows, int64_t cols) {
  TEMPER_ASSERT(rows > 0 && cols > 0);
  return {nullptr, 0, type, rows, cols, is_quantized(type) ? cols : round_up(cols, kRowAlignment)};
}

int64_t allocation_bytes(const Tensor& whole) {
  return is_quantized(whole.type) ? whole.extent() : whole.rows * whole.stride * size_of(whole.type);
}

}  // namespace

std::shared_ptr<void> Backend::counted_buffer(int64_t bytes) {
  ++allocation_count_;
  return allocate_buffer(bytes);
}

Tensor Backend::allocate(DType type, int64_t rows, int64_t cols) {
  Tensor tensor = shape_of(type, rows, cols);
  requested_bytes_ += allocation_bytes(tensor);
  if (!counting_only_) tensor.buffer = counted_buffer(allocation_bytes(tensor));
  return tensor;
}

Tensor Backend::allocate_on_host(DType type, int64_t rows, int64_t cols) {
  Tensor tensor = shape_of(type, rows, cols);
  tensor.on_host = true;
  requested_host_bytes_ += allocation_bytes(tensor);
  if (counting_only_) return tensor;
  ++allocation_count_;
  tensor.buffer = allocate_host_buffer(allocation_bytes(tensor));
  return tensor;
}

void Backend::put(const Tensor& to, const void* from) {
  ++write_count_;
  if (!to.on_host) return write_bytes(to.buffer.get(), to.offset, from, to.extent());
  wait_for_transfers();
  std::memcpy(host_address(to), from, to.extent());
}

void Backend::get(const Tensor& from, void* to) {
  if (!from.on_host) return read_bytes(from.buffer.get(), from.offset, to, from.extent());
  wait_for_transfers();
  std::memcpy(to, host_address(from), from.extent());
}

void Backend::write_weight(const Tensor& to, const HostTensor& matrix) {
  TEMPER_ASSERT(matrix.count() == to.rows * to.cols);
  TEMPER_ASSERT(matrix.type == to.type || (is_float(matrix.type) && is_float(to.type)));
  TEMPER_ASSERT(!is_quantized(to.type) || matrix.bytes() == to.extent());
  if (!in_dry_run_) store_weight(to, matrix);
}

void Backend::store_weight(const Tensor& to, const HostTensor& matrix) {
  if (is_quantized(to.type)) return put(to, matrix.data);
  write(to, matrix.type, matrix.data);
}

void Backend::start_transfer(const Tensor& from, const Tensor& to) {
  TEMPER_ASSERT(from.on_host != to.on_host && from.extent() == to.extent());
  if (in_dry_run_) return;
  if (from.on_host && to.type == DType::kI32) ++write_count_;
  transfer(from, to);
}

void Backend::transfer(const Tensor& from, const Tensor& to) {
  if (from.on_host) return put(to, host_address(from));
  get(from, host_address(to));
}

void Backend::finish_transfers() {
  if (!in_dry_run_) join_transfers();
}

int64_t Backend::count_only(const std::function<void()>& work) {
  counting_only_ = true;
  const ScopeExit done([this] { counting_only_ = false; });
  return dry_run(work);
}

Tensor Backend::load_weight(const HostTensor& matrix) {
  TEMPER_ASSERT(matrix.shape.size() == 2);
  const DType type = is_quantized(matrix.type) ? matrix.type : activation_type();
  Tensor weight = allocate(type, matrix.shape[0], matrix.shape[1]);
  write_weight(weight, matrix);
  return weight;
}

void Backend::write(const Tensor& to, DType host_type, const void* from) {
  if (in_dry_run_) return;
  if (is_gguf_type(to.type)) return write_weight(to, {host_type, {to.rows, to.cols}, from});
  if (host_type == to.type && is_dense(to)) return put(to, from);
  std::vector<char> staging;
  for_each_piece(to, [&](const Tensor& piece, int64_t first) {
    staging.resize(piece.extent());
    // What lies between the rows may belong to another view.
    if (!is_dense(piece)) get(piece, staging.data());
    for (int64_t row = 0; row < piece.rows; ++row) {
      convert(host_type, static_cast<const char*>(from) + (first + row * to.cols) * size_of(host_type),
              to.type, &staging[row * to.stride * size_of(to.type)], to.cols);
    }
    put(piece, staging.data());
  });
}

void Backend::read(const Tensor& from, DType host_type, void* to) {
  if (in_dry_run_) return;
  if (host_type == from.type && is_dense(from)) {
    get(from, to);
    if (is_quantized(from.type)) restore_weight(from, to);
    return;
  }
  std::vector<char> staging;
  for_each_piece(from, [&](const Tensor& piece, int64_t first) {
    staging.resize(piece.extent());
    get(piece, staging.data());
    for (int64_t row = 0; row < piece.rows; ++row) {
      convert(from.type, &staging[row * from.stride * size_of(from.type)], host_type,
              static_cast<char*>(to) + (first + row * from.cols) * size_of(host_type), from.cols);
    }
  });
}

void Backend::write(const Tensor& to, std::span<const float> from) {
  TEMPER_ASSERT(std::ssize(from) == to.rows * to.cols);
  write(to, DType::kF32, from.data());
}

void Backend::write(const Tensor& to, std::span<const int32_t> from) {
  TEMPER_ASSERT(std::ssize(from) == to.rows * to.cols);
  write(to, DType::kI32, from.data());
}

void Backend::write_rows(const Tensor& to, const RowMaker& make) {
  if (in_dry_run_) return;
  std::vector<char> staging;
  for_each_piece(to, [&](const Tensor& piece, int64_t first) {
    staging.resize(piece.extent());
    for (int64_t row = 0; row < piece.rows; ++row)
      make(first / to.cols + row, &staging[row * to.stride * size_of(to.type)]);
    put(piece, staging.data());
  });
}

HostTensor Backend::read(const Tensor& from) {
  HostTensor copy{from.type, {from.rows, from.cols}};
  read(from, from.type, copy.allocate());
  return copy;
}

std::vector<float> Backend::read_floats(const Tensor& from) {
  std::vector<float> values(from.rows * from.cols);
  read(from, DType::kF32, values.data());
  return values;
}

void Backend::run(const ops::Op& op) {
  ops::check(op, activation_type());
  if (observer_ && !in_dry_run_) return observer_(op, [&] { execute(op); });
  execute(op);
}

Timing Backend::time(const std::function<void()>& work) {
  const Stopwatch stopwatch;
  work();
  return [seconds = stopwatch.seconds()] { return seconds; };
}

Tensor Backend::scratch(DType type, int64_t rows, int64_t cols) {
  const Tensor shape = shape_of(type, rows, cols);
  auto [buffer, offset] = workspace_.take(allocation_bytes(shape), max_buffer_bytes());
  const bool was_planned = buffer != nullptr;
  TEMPER_ASSERT(in_dry_run_ || was_planned);
  return {std::move(buffer), offset, type, rows, cols, shape.stride};
}

int64_t Backend::dry_run(const std::function<void()>& work) {
  TEMPER_ASSERT(!in_dry_run_);
  workspace_.take_high_water();
  in_dry_run_ = true;
  const ScopeExit done([this] { in_dry_run_ = false; });
  work();
  return workspace_.take_high_water();
}

void Backend::reserve(int64_t workspace_bytes) {
  wait();
  forget_replays();
  finish_preparing();
  workspace_.reserve(workspace_bytes, max_buffer_bytes(),
                     [this](int64_t bytes) { return counted_buffer(bytes); });
  finish_reserving();
}

void Backend::release_workspace() {
  wait();
  forget_replays();
  workspace_.release();
}

}  // namespace temper
