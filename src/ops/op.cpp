#include "ops/op.h"

#include <fmt/args.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "quant/quantized.h"

namespace temper::ops {

Signature::Detail::Detail(int64_t number) : text(fmt::to_string(number)) {}
Signature::Detail::Detail(float number) : text(fmt::to_string(number)) {}
Signature::Detail::Detail(std::string_view name) : text(name) {}
Signature::Detail::Detail(const Tensor& tensor) : text(tensor.describe()) {}

void Signature::add(Access access, std::string_view name, Tensor& t, DType type, Shape shape) {
  if (list != nullptr) return list->push_back({name, &t, access});
  if (t.rows <= 0 || t.cols <= 0) refuse("{} is missing", {name});
  const auto [rows, cols] = shape.rows < 0 ? Shape(t) : shape;
  if (t.type != type || t.rows != rows || t.cols != cols)
    refuse("wanted {} as {}, got {}", {name, Tensor{.type = type, .rows = rows, .cols = cols}, t});
  if (t.stride < t.cols) refuse("the rows of {} {} overlap (stride {})", {name, t, t.stride});
  if (is_gguf_type(type) && cols % block_of(type).values != 0)
    refuse("the rows of {} {} are not made of blocks of {}", {name, t, block_of(type).values});
  if (t.on_host) refuse("{} {} is in the host's memory", {name, t});
}

void Signature::check_soft_cap(float cap) const {
  if (!std::isfinite(cap) || cap < 0) refuse("wanted a soft cap of 0 or more, got {}", {cap});
}

void Signature::refuse(std::string_view format, std::initializer_list<Detail> details) const {
  fmt::dynamic_format_arg_store<fmt::format_context> arguments;
  for (const Detail& detail : details) arguments.push_back(detail.text);
  fail("{}: {}", op, fmt::vformat(format, arguments));
}

double bytes_of(const Tensor& tensor) {
  return static_cast<double>(is_quantized(tensor.type) ? tensor.extent()
                                                       : tensor.rows * tensor.cols * size_of(tensor.type));
}

double unused_bytes(const Tensor& table, int64_t used) {
  return bytes_of(table) * static_cast<double>(std::max<int64_t>(0, table.rows - used)) /
         static_cast<double>(table.rows);
}

}  // namespace temper::ops
