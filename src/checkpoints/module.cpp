#include "checkpoints/module.h"

#include <numeric>

namespace temper {
namespace {

std::vector<int64_t> inverse_of(const std::vector<int64_t>& order) {
  std::vector<int64_t> inverse(order.size());
  for (size_t i = 0; i < order.size(); ++i) inverse[order[i]] = static_cast<int64_t>(i);
  return inverse;
}

std::string with_half(std::string name, const char* half) {
  constexpr std::string_view kBoth = "gate_up";
  return name.replace(name.rfind(kBoth), kBoth.size(), half);
}

}  // namespace

std::vector<int64_t> HeadTiling::sources(int64_t count, bool in_gguf_order) const {
  const int64_t ratio = size > 0 ? (count - first) / size / key_heads : 1;
  if (ratio == 1) return {};
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t i = first; i < count; ++i) {
    const int64_t head = (i - first) / size;
    order[i] += (head % key_heads * ratio + head / key_heads - head) * size;
  }
  return in_gguf_order ? order : inverse_of(order);
}

std::vector<int64_t> Module::shape() const {
  if (!stored_shape.empty()) return stored_shape;
  if (experts > 0) return {experts, out, in};
  return in > 0 ? std::vector{out, in} : std::vector{out};
}

std::vector<int64_t> Module::bias_shape() const {
  return experts > 0 ? std::vector{experts, out} : std::vector{shape().front()};
}

std::vector<int64_t> Module::gguf_shape() const {
  std::vector<int64_t> sizes = shape();
  if (sizes.size() > 1 && (kind == ModuleKind::kNorm || kind == ModuleKind::kAuxiliary)) std::erase(sizes, 1);
  return sizes;
}

std::vector<Module> Module::halves() const {
  std::vector<Module> both;
  for (const char* half : {"gate", "up"}) {
    Module& each = both.emplace_back(*this);
    each.name = with_half(name, half);
    each.gguf_name = with_half(gguf_name, half);
    each.out = out / 2;
  }
  return both;
}

std::vector<int64_t> Module::rows_of_half(int64_t half) const {
  const int64_t width = out / 2;
  std::vector<int64_t> rows(experts * width);
  for (int64_t i = 0; i < std::ssize(rows); ++i) rows[i] = i / width * out + half * width + i % width;
  return rows;
}

std::vector<int64_t> Module::row_sources(bool in_model_order) const {
  if (gguf.in_use) return gguf.rows.sources(shape().front(), in_model_order);
  if (storage != ExpertStorage::kGptOss || !is_gate_up()) return {};
  std::vector<int64_t> order(all_rows());
  for (int64_t i = 0; i < std::ssize(order); ++i)
    order[i] = i / out * out + i % (out / 2) * 2 + i % out / (out / 2);
  return in_model_order ? order : inverse_of(order);
}

std::vector<int64_t> Module::column_sources(bool in_model_order) const {
  return gguf.in_use ? gguf.cols.sources(shape().back(), in_model_order) : std::vector<int64_t>();
}

}  // namespace temper
