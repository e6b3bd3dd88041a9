#pragma once

#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "ops/tensor.h"

// An op is a plain struct that any backend can run. It describes itself with these members:
//
//   kInfo        its name, and whether it is heavy
//   operands()   every tensor that it has, given or not
//   check(c)     the shapes and types that its comments promise
//   cost()       for the profile; or cost(read), if that depends on integers in the device's memory
//   kind()       optional: the sizes and types by which the profile tells its calls apart
//
// In the ops' comments, `act` is the backend's activation type (f32 on the CPU, bf16 on a GPU) and `weight`
// is the type that Backend::load_weight gave. Sums are always taken in f32. An output shares memory with an
// input only where its comment says that it may.
namespace temper::ops {

// An op that fails a GPU's self-check moves to the CPU, with copies of all its operands. A heavy op would
// then be so slow that it moves only with --allow-cpu-fallback.
enum Load { kLight, kHeavy };

struct OpInfo {
  constexpr OpInfo(std::string_view name, Load load) : name(name), load(load) {}

  std::string_view name;  // as `temper doctor` and profiles show it
  Load load;
};

enum class Access { kRead, kWrite, kReadWrite };
using enum Access;

struct Operand {
  std::string_view name;
  Tensor* tensor;
  Access access = kRead;
};

using Operands = std::vector<Operand>;

// Throws Errors that name the op, the operand and the sizes. Tensors must be the op's own members, since an
// operand's name is found from its address.
struct ShapeCheck {
  // A value in a message.
  struct Detail {
    Detail(int64_t number);
    Detail(float number);
    Detail(std::string_view name);
    Detail(const Tensor& tensor);

    std::string text;
  };

  std::string_view op;
  const Operands& operands;
  DType act;

  void want(const Tensor& t, DType type, int64_t rows, int64_t cols) const;
  void want(const Tensor& t, DType type, const Tensor& like) const { want(t, type, like.rows, like.cols); }
  void want(const Tensor& t, DType type) const { want(t, type, t); }
  void soft_cap(float cap) const;
  [[noreturn]] void refuse(std::string_view format, std::initializer_list<Detail> details = {}) const;
  std::string_view name_of(const Tensor& t) const;

  // The type to ask for: the tensor's own where that is allowed.
  DType act_or_f32(const Tensor& t) const { return t.type == DType::kF32 ? t.type : act; }
  DType weight(const Tensor& t) const { return act == DType::kF32 && is_float(t.type) ? t.type : act; }
};

// The least that an op needs, besides reading and writing each of its operands once.
struct Cost {
  double operations = 0;     // the multiplications and additions of its matrix products
  double skipped_bytes = 0;  // of that reading and writing, which it does not do
};

using ReadIntegers = std::function<std::vector<int32_t>(const Tensor&)>;

double bytes_of(const Tensor& tensor);
// The bytes of a table's rows that `used` lookups leave untouched.
double unused_bytes(const Tensor& table, int64_t used);
// Of a matrix product, whose third size is `other`.
inline double product_operations(const Tensor& matrix, int64_t other) {
  return 2 * static_cast<double>(matrix.rows * matrix.cols) * static_cast<double>(other);
}

}  // namespace temper::ops
