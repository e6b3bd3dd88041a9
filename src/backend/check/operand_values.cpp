#include "backend/check/operand_values.h"

#include <tuple>

#include "base/error.h"
#include "quant/quantize.h"

namespace temper {
namespace {

template <class Value>
HostMatrix read_as(DType type, Backend& backend, const Tensor& from) {
  std::vector<Value> values(from.rows * from.cols);
  backend.read(from, type, values.data());
  return {from.rows, from.cols, {values.begin(), values.end()}};
}

template <class Value>
void write_as(DType type, Backend& backend, const Tensor& to, const HostMatrix& from) {
  backend.write(to, type, std::vector<Value>(from.values.begin(), from.values.end()).data());
}

void write_matrix(Backend& backend, const Tensor& to, const HostMatrix& from) {
  if (to.type == DType::kI32) return write_as<int32_t>(to.type, backend, to, from);
  if (to.type == DType::kU8) return write_as<uint8_t>(to.type, backend, to, from);
  write_as<float>(DType::kF32, backend, to, from);
}

HostMatrix read_quantized(Backend& backend, const Tensor& from) {
  std::vector<char> bytes(from.extent());
  backend.read(from, from.type, bytes.data());
  std::vector<float> values(from.rows * from.cols);
  dequantize(from.type, bytes.data(), from.rows, from.cols, 0, from.rows, values.data());
  if (backend.activation_type() == DType::kBF16) {
    for (float& value : values) value = bf16_to_float(float_to_bf16(value));
  }
  return {from.rows, from.cols, {values.begin(), values.end()}};
}

DType widened(DType type) { return is_float(type) ? DType::kF32 : type; }

void transfer(Backend& from_backend, const Tensor& from, Backend& to_backend, const Tensor& to) {
  const DType type = widened(from.type);
  std::vector<char> bytes(is_quantized(type) ? from.extent() : from.rows * from.cols * size_of(type));
  from_backend.read(from, type, bytes.data());
  to_backend.write(to, type, bytes.data());
}

}  // namespace

Tensor as_stored(const Tensor& tensor) {
  if (!is_quantized(tensor.type)) return tensor;
  return {tensor.buffer, tensor.offset, DType::kU8, 1, tensor.extent(), tensor.extent(), tensor.on_host};
}

HostMatrix read_matrix(Backend& backend, const Tensor& from) {
  if (is_quantized(from.type)) return read_quantized(backend, from);
  if (from.type == DType::kI32) return read_as<int32_t>(from.type, backend, from);
  if (from.type == DType::kU8) return read_as<uint8_t>(from.type, backend, from);
  return read_as<float>(DType::kF32, backend, from);
}

OperandValues read_operands(Backend& backend, ops::Op op) {
  OperandValues values;
  for (const ops::Operand& operand : ops::operands_of(op)) {
    values[operand.name] = read_matrix(backend, *operand.tensor);
  }
  return values;
}

OperandValues run_on_copies(ops::Op op, const OperandValues& values, Backend& trusted) {
  TEMPER_ASSERT(trusted.activation_type() == DType::kF32);
  std::map<std::tuple<void*, int64_t, int64_t, int64_t>, Tensor> copies;
  for (const ops::Operand& operand : ops::operands_of(op)) {
    Tensor& tensor = *operand.tensor;
    Tensor& copy = copies[{tensor.buffer.get(), tensor.offset, tensor.rows, tensor.cols}];
    if (!copy) {
      copy = trusted.allocate(is_quantized(tensor.type) ? DType::kF32 : widened(tensor.type), tensor.rows,
                              tensor.cols);
      write_matrix(trusted, copy, values.at(operand.name));
    }
    tensor = copy;
  }
  trusted.prepare([&] { trusted.run(op); });
  trusted.run(op);
  return read_operands(trusted, op);
}

void run_elsewhere(ops::Op op, Backend& home, Backend& other) {
  TEMPER_ASSERT(other.activation_type() == DType::kF32);
  std::vector<std::pair<Tensor, Tensor>> results;
  for (const ops::Operand& operand : ops::operands_of(op)) {
    Tensor& tensor = *operand.tensor;
    const Tensor copy = other.allocate(widened(tensor.type), tensor.rows, tensor.cols);
    if (operand.access != ops::Access::kWrite) transfer(home, tensor, other, copy);
    if (operand.access != ops::Access::kRead) results.emplace_back(copy, tensor);
    tensor = copy;
  }
  other.prepare([&] { other.run(op); });
  other.run(op);
  for (const auto& [copy, original] : results) transfer(other, copy, home, original);
}

}  // namespace temper
