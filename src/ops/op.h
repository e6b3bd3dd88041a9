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
//   describe(s)  gives a Signature each operand that it uses, with the type and shape that it must have
//   cost()       optional: for the profile; or cost(read), if that depends on integers in the device's memory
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
using enum DType;

struct Operand {
  std::string_view name;
  Tensor* tensor;
  Access access;
};

struct Shape {
  Shape() = default;  // any shape
  Shape(int64_t rows, int64_t cols) : rows(rows), cols(cols) {}
  Shape(const Tensor& like) : Shape(like.rows, like.cols) {}

  int64_t rows = -1, cols = -1;
};

// Takes an op's operands, and either lists them or checks them. Errors name the op, the operand and the
// sizes.
struct Signature {
  // A value in a message.
  struct Detail {
    Detail(int64_t number);
    Detail(float number);
    Detail(std::string_view name);
    Detail(const Tensor& tensor);

    std::string text;
  };

  std::string_view op;
  DType act;
  std::vector<Operand>* list = nullptr;

  void add(Access access, std::string_view name, Tensor& t, DType type, Shape shape = {});
  void in(std::string_view name, Tensor& t, DType type, Shape shape = {}) {
    add(kRead, name, t, type, shape);
  }
  void out(std::string_view name, Tensor& t, DType type, Shape shape = {}) {
    add(kWrite, name, t, type, shape);
  }
  void in_out(std::string_view name, Tensor& t, DType type, Shape shape = {}) {
    add(kReadWrite, name, t, type, shape);
  }

  void check_soft_cap(float cap) const;
  [[noreturn]] void refuse(std::string_view format, std::initializer_list<Detail> details = {}) const;

  // The type to ask for: the tensor's own where that is allowed.
  DType act_or_f32(const Tensor& t) const { return t.type == kF32 ? t.type : act; }
  DType weight_type(const Tensor& t) const { return act == kF32 && is_float(t.type) ? t.type : act; }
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
