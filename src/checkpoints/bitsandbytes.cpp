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
#include "base/log.h"
#include "quant/quantize.h"

namespace temper {
namespace {

constexpr std::array<std::string_view, 7> kStateKeys{
    "quant_type", "blocksize", "dtype", "shape", "nested_blocksize", "nested_dtype", "nested_offset"};

std::string state_name(const std::string& weight, std::string_view kind) {
  return fmt::format("{}.quant_state.bitsandbytes__{}", weight, kind);
}

// Another tensor of the weight's module.
std::string sibling(const std::string& weight, const char* leaf) {
  return weight.substr(0, weight.rfind('.') + 1) + leaf;
}

HostTensor take_part(TensorMap& tensors, const std::string& name) {
  auto entry = tensors.extract(name);
  if (!entry) fail("the tensor {} is missing", name);
  return std::move(entry.mapped());
}

[[noreturn]] void reject_part(const std::string& name, const HostTensor& part, std::string_view wanted) {
  fail("the tensor {} is {}{}, but should be {}", name, name_of(part.type), part.shape, wanted);
}

HostTensor take_part(TensorMap& tensors, const std::string& name, DType type,
                     const std::vector<int64_t>& shape) {
  HostTensor part = take_part(tensors, name);
  if (part.type != type || part.shape != shape)
    reject_part(name, part, fmt::format("{}{}", name_of(type), shape));
  return part;
}

std::vector<float> take_floats(TensorMap& tensors, const std::string& name, int64_t count) {
  const HostTensor part = take_part(tensors, name, DType::kF32, {count});
  std::vector<float> values = part.to_floats();
  release_pages(part);
  for (const float value : values) {
    if (!std::isfinite(value)) fail("the tensor {} should hold finite numbers, but has {}", name, value);
  }
  return values;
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

HostTensor take_4bit(TensorMap& tensors, const std::string& name, DType type, int64_t rows, int64_t cols) {
  const bool nested = type == DType::kNF4;
  const State state = take_state(tensors, name, {rows, cols}, nested);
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

HostTensor take_8bit(TensorMap& tensors, const std::string& name, int64_t rows, int64_t cols) {
  if (const std::string format = sibling(name, "weight_format"); tensors.contains(format)) {
    const HostTensor order = take_part(tensors, format, DType::kU8, {});
    if (const int value = *static_cast<const uint8_t*>(order.data); value != 0)
      fail("the tensor {} should be 0, for weights stored row by row, but is {}", format, value);
  }
  const HostTensor codes = take_part(tensors, name, DType::kI8, {rows, cols});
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

// The bnb_4bit_* keys are not read, since each matrix has a quant_state of its own.
void check_quantization_config(const JsonFields& config) {
  const std::optional<JsonFields> fields = config.object("quantization_config");
  if (!fields) return;
  const bool eight_bits = fields->flag("load_in_8bit", false);
  const bool four_bits = fields->flag("load_in_4bit", false);
  // The oldest checkpoints have only these flags.
  const std::string method = fields->text("quant_method", eight_bits || four_bits ? "bitsandbytes" : "");
  if (method.empty()) config.reject("quantization_config", "an object with a \"quant_method\"");
  if (method != "bitsandbytes") {
    fail(
        "{}: weights quantised with {} are not supported (only bitsandbytes' are): use the original model, "
        "with --quantize if need be",
        config.source(), to_text(method));
  }
  if (eight_bits) {
    inform(
        "{}: activations are not quantised, as they are in bitsandbytes, so llm_int8_threshold has no effect",
        config.source());
  }
}

std::optional<DType> bitsandbytes_type(const TensorMap& tensors, const std::string& name) {
  if (tensors.contains(name + ".absmax") || tensors.contains(state_name(name, "nf4")) ||
      tensors.contains(state_name(name, "fp4"))) {
    return tensors.contains(name + ".nested_absmax") ? DType::kNF4 : DType::kNF4Single;
  }
  const auto weight = tensors.find(name);
  if (weight != tensors.end() && weight->second.type == DType::kI8) return DType::kInt8;
  return std::nullopt;
}

HostTensor take_bitsandbytes(TensorMap& tensors, const std::string& name, int64_t rows, int64_t cols) {
  const DType type = bitsandbytes_type(tensors, name).value();
  return type == DType::kInt8 ? take_8bit(tensors, name, rows, cols)
                              : take_4bit(tensors, name, type, rows, cols);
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
