// For a weight W = <module>.weight of n values:
//
//   4 bits  W                                  ceil(n / 2) bytes of codes, under any type
//           W.quant_state.bitsandbytes__nf4    (or __fp4) the bytes of a JSON object
//           W.quant_map                        the 16 values
//           W.absmax                           a scale for each block, or if nested its u8 code
//           W.nested_absmax, .nested_quant_map if nested: the groups' scales, and 256 values
//   8 bits  W                                  i8 [rows, cols]
//           <module>.SCB                       each row's largest magnitude
//           <module>.weight_format             0, for row by row; older files lack it
#include "checkpoints/bitsandbytes.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "base/json.h"
#include "base/json_fields.h"
#include "checkpoints/parts.h"
#include "quant/quantize.h"

namespace temper {
namespace {

constexpr std::array<std::string_view, 7> kStateKeys{
    "quant_type", "blocksize", "dtype", "shape", "nested_blocksize", "nested_dtype", "nested_offset"};

std::string state_name(const std::string& weight, std::string_view kind) {
  return fmt::format("{}.quant_state.bitsandbytes__{}", weight, kind);
}

std::vector<float> take_floats(TensorMap& tensors, const std::string& name, int64_t count) {
  return finite_values(name, take_part(tensors, name, DType::kF32, {count}));
}

// The quant_state of a 4-bit matrix.
struct State {
  int64_t block = 0;  // values for each stored scale
  int64_t group = 0;  // with double quantisation, values for each stored scale of a group
  float offset = 0;
};

State take_state(TensorMap& tensors, const std::string& weight, const std::vector<int64_t>& shape,
                 bool nested) {
  const char* kind = tensors.contains(state_name(weight, "fp4")) ? "fp4" : "nf4";
  const std::string name = state_name(weight, kind);
  const HostTensor text = take_part(tensors, name);
  if (text.type != DType::kU8) reject_part(name, text, "u8");
  const std::string source = "the tensor " + name;
  const Json json = parse_json(text.view(), source);
  if (!json.is_object()) fail("{}: expected a JSON object, found {}", source, json.type_name());
  for (auto item = json.begin(); item != json.end(); ++item) {
    if (std::find(kStateKeys.begin(), kStateKeys.end(), item.key()) == kStateKeys.end())
      fail("{}: unknown key {}", source, to_text(item.key()));
    if (!nested && item.key().starts_with("nested_")) fail("the tensor {}.nested_absmax is missing", weight);
  }

  const JsonFields fields(json, source);
  if (fields.text("quant_type") != kind) fields.reject("quant_type", to_text(kind));
  if (const Json* stated = fields.find("shape"); stated == nullptr || *stated != Json(shape))
    fields.reject("shape", fmt::format("the configuration's {}", shape));
  State state{.block = fields.count("blocksize")};
  if (state.block % kQuantizedBlock != 0) fields.reject("blocksize", "a multiple of 64");
  if (!nested) return state;

  fields.require("nested_dtype", "float32");
  state.group = state.block * fields.count("nested_blocksize");
  if (state.group % (kQuantizedBlock * kBlocksPerGroup) != 0)
    fields.reject("nested_blocksize", "a multiple of 256");
  const Json* offset = fields.find("nested_offset");
  if (offset == nullptr || !offset->is_number() || std::abs(offset->get<double>()) > 1e38)
    fields.reject("nested_offset", "a finite number");
  state.offset = offset->get<float>();
  return state;
}

// Fills `count` scales with each of `from` repeated, for a file whose blocks are `times` as long as Temper's.
template <class T>
void repeat_each(const T* from, int64_t times, T* to, int64_t count) {
  for (int64_t first = 0; first < count; first += times)
    std::fill_n(to + first, std::min(times, count - first), *from++);
}

HostTensor take_4bit(TensorMap& tensors, const std::string& name, DType type,
                     const std::vector<int64_t>& shape) {
  const int64_t rows = HostTensor{.shape = shape}.rows(), cols = shape.back();
  const bool nested = type == DType::kNF4;
  const State state = take_state(tensors, name, shape, nested);
  const HostTensor codes = take_part(tensors, name);
  // The division comes first because an absurd shape's product would overflow.
  if (rows > 2 * codes.bytes() / cols || codes.bytes() != ceil_div(rows * cols, 2))
    reject_part(name, codes, fmt::format("half a byte for each of {} x {} values", rows, cols));
  const int64_t count = rows * cols;
  const QuantizedBuffer matrix(type, rows, cols);
  std::memcpy(matrix.bytes, codes.data, codes.bytes());
  std::fill(matrix.bytes + codes.bytes(), matrix.bytes + matrix.layout.scales, 0);
  release_pages(codes);

  float* tables = matrix.floats_at(matrix.layout.tables);
  std::ranges::copy(take_floats(tensors, name + ".quant_map", 16), tables + kValuesAt);
  const int64_t blocks = ceil_div(count, kQuantizedBlock);
  const int64_t stored_blocks = ceil_div(count, state.block);
  if (!nested) {
    repeat_each(take_floats(tensors, name + ".absmax", stored_blocks).data(), state.block / kQuantizedBlock,
                matrix.floats_at(matrix.layout.scales), blocks);
    return matrix.tensor;
  }
  const HostTensor scale_codes = take_part(tensors, name + ".absmax", DType::kU8, {stored_blocks});
  repeat_each(static_cast<const uint8_t*>(scale_codes.data), state.block / kQuantizedBlock,
              matrix.bytes + matrix.layout.scales, blocks);
  release_pages(scale_codes);
  repeat_each(take_floats(tensors, name + ".nested_absmax", ceil_div(count, state.group)).data(),
              state.group / (kQuantizedBlock * kBlocksPerGroup), matrix.floats_at(matrix.layout.group_scales),
              ceil_div(blocks, kBlocksPerGroup));
  std::ranges::copy(take_floats(tensors, name + ".nested_quant_map", 256), tables + kScaleValuesAt);
  tables[kScaleOffsetAt] = state.offset;
  return matrix.tensor;
}

HostTensor take_8bit(TensorMap& tensors, const std::string& name, const std::vector<int64_t>& shape) {
  if (const std::string format = sibling(name, "weight_format"); tensors.contains(format)) {
    const HostTensor order = take_part(tensors, format, DType::kU8, {});
    if (const int value = *static_cast<const uint8_t*>(order.data); value != 0)
      fail("the tensor {} should be 0, for weights stored row by row, but is {}", format, value);
  }
  const HostTensor codes = take_part(tensors, name, DType::kI8, shape);
  const int64_t rows = codes.rows(), cols = shape.back();
  const std::vector<float> largest = take_floats(tensors, sibling(name, "SCB"), rows);
  const QuantizedBuffer matrix(DType::kInt8, rows, cols);
  for (int64_t row = 0; row < rows; ++row) {
    uint8_t* to = matrix.bytes + row * int8_row_bytes(cols);
    std::memcpy(to, static_cast<const char*>(codes.data) + row * cols, cols);
    std::fill(to + cols, to + int8_row_bytes(cols), 0);
    matrix.floats_at(matrix.layout.scales)[row] = largest[row] / 127;
  }
  release_pages(codes);
  return matrix.tensor;
}

// The quant_state, padded to a fixed length so that a file can be laid out before `offset` is known.
HostTensor state_tensor(const std::vector<int64_t>& shape, std::string_view decoded_type, float offset) {
  constexpr int64_t kStateBytes = 256;
  auto text = std::make_shared<std::string>(to_text({{"quant_type", "nf4"},
                                                     {"blocksize", kQuantizedBlock},
                                                     {"dtype", decoded_type},
                                                     {"shape", shape},
                                                     {"nested_blocksize", kBlocksPerGroup},
                                                     {"nested_dtype", "float32"},
                                                     {"nested_offset", offset}}));
  TEMPER_ASSERT(std::ssize(*text) <= kStateBytes);
  text->resize(kStateBytes, ' ');
  return {DType::kU8, {kStateBytes}, text->data(), text};
}

}  // namespace

std::optional<DType> bitsandbytes_type(const TensorMap& tensors, const std::string& name) {
  if (tensors.contains(name + ".absmax") || tensors.contains(state_name(name, "nf4")) ||
      tensors.contains(state_name(name, "fp4"))) {
    return tensors.contains(name + ".nested_absmax") ? DType::kNF4 : DType::kNF4Single;
  }
  const auto weight = tensors.find(name);
  if (weight != tensors.end() && weight->second.type == DType::kI8) return DType::kInt8;
  return std::nullopt;
}

HostTensor take_bitsandbytes(TensorMap& tensors, const std::string& name, const std::vector<int64_t>& shape) {
  const DType type = bitsandbytes_type(tensors, name).value();
  return type == DType::kInt8 ? take_8bit(tensors, name, shape) : take_4bit(tensors, name, type, shape);
}

TensorMap bitsandbytes_parts(const std::string& name, const HostTensor& matrix,
                             std::string_view decoded_type) {
  TEMPER_ASSERT(matrix.type == DType::kNF4);
  const QuantizedLayout layout = quantized_layout(matrix.type, matrix.shape[0], matrix.shape[1]);
  const auto* bytes = static_cast<const char*>(matrix.data);
  const auto part = [&](DType type, std::vector<int64_t> shape, int64_t at) {
    return HostTensor{type, std::move(shape), bytes == nullptr ? nullptr : bytes + at, matrix.owner};
  };
  const auto table = [&](int64_t first, int64_t count) {
    return part(DType::kF32, {count}, layout.tables + 4 * first);
  };
  const int64_t blocks = ceil_div(matrix.count(), kQuantizedBlock);
  const float offset = bytes == nullptr ? 0 : table(kScaleOffsetAt, 1).to_floats()[0];
  return {
      {name, part(DType::kU8, {ceil_div(matrix.count(), 2), 1}, 0)},
      {name + ".absmax", part(DType::kU8, {blocks}, layout.scales)},
      {name + ".nested_absmax", part(DType::kF32, {ceil_div(blocks, kBlocksPerGroup)}, layout.group_scales)},
      {name + ".quant_map", table(kValuesAt, 16)},
      {name + ".nested_quant_map", table(kScaleValuesAt, 256)},
      {state_name(name, "nf4"), state_tensor(matrix.shape, decoded_type, offset)}};
}

Json bitsandbytes_config(std::string_view decoded_type) {
  return {{"quant_method", "bitsandbytes"},
          {"load_in_4bit", true},
          {"load_in_8bit", false},
          {"bnb_4bit_quant_type", "nf4"},
          {"bnb_4bit_use_double_quant", true},
          {"bnb_4bit_quant_storage", "uint8"},
          {"bnb_4bit_compute_dtype", decoded_type}};
}

}  // namespace temper
