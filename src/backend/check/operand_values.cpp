#include "backend/check/operand_values.h"

#include <tuple>

#include "base/error.h"

namespace temper {

HostMatrix read_matrix(Backend& backend, const Tensor& from) {
  if (from.type == DType::kI32) {
    std::vector<int32_t> values(from.rows * from.cols);
    backend.read(from, DType::kI32, values.data());
    return {from.rows, from.cols, {values.begin(), values.end()}};
  }
  const std::vector<float> values = backend.read_floats(from);
  return {from.rows, from.cols, {values.begin(), values.end()}};
}

void write_matrix(Backend& backend, const Tensor& to, const HostMatrix& from) {
  if (to.type == DType::kI32) {
    backend.write(to, std::vector<int32_t>(from.values.begin(), from.values.end()));
  } else {
    backend.write(to, std::vector<float>(from.values.begin(), from.values.end()));
  }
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
      copy =
          trusted.allocate(tensor.type == DType::kI32 ? DType::kI32 : DType::kF32, tensor.rows, tensor.cols);
      write_matrix(trusted, copy, values.at(operand.name));
    }
    tensor = copy;
  }
  trusted.prepare([&] { trusted.run(op); });
  trusted.run(op);
  return read_operands(trusted, op);
}

}  // namespace temper
