#pragma once

// Apple's Metal Performance Primitives on the emulator, as far as our prelude uses them. tests/msl reads this
// too, and then it has no body for the product.

#include <metal_stdlib>

#ifndef EMULATED_TENSORS
#error cooperative tensors as factors need version 4.0 of the language, and macOS 26.2
#endif

namespace metal {

struct execution_simdgroup {};

template <class Type>
using remove_addrspace_t = Type;

template <class Element, int kCount>
struct cooperative_tensor {
  Element& operator[](int index) { return elements[index]; }

  Element elements[kCount];
};

}  // namespace metal

namespace mpp {
namespace tensor_ops {

// Apple's is itself a template argument, which C++14 does not allow.
struct matmul2d_descriptor {
  enum class mode { multiply, multiply_accumulate };
  enum { kHasNoModel, kAsStored, kTransposesRight };

  constexpr matmul2d_descriptor(int m, int n, int k, bool transpose_left, bool transpose_right,
                                bool /*relaxed*/, mode how)
      : kind(m != 16 || n != 32 || k != 16 || transpose_left || how != mode::multiply_accumulate ? kHasNoModel
             : transpose_right ? kTransposesRight
                               : kAsStored) {}
  constexpr operator int() const { return kind; }

  int kind;
};

template <int kKind, class Scope>
struct matmul2d {
  static_assert(kKind != matmul2d_descriptor::kHasNoModel && __is_same(Scope, metal::execution_simdgroup),
                "only a simdgroup's 16 x 32 x 16 with accumulation has a model");
  using Left = metal::cooperative_tensor<bfloat, 8>;
  using Right = metal::cooperative_tensor<bfloat, 16>;
  using Sums = metal::cooperative_tensor<float, 16>;

  template <class OfLeft, class OfRight, class OfSums>
  metal::cooperative_tensor<OfLeft, 8> get_left_input_cooperative_tensor() const {
    return {};
  }
  template <class OfLeft, class OfRight, class OfSums>
  metal::cooperative_tensor<OfRight, 16> get_right_input_cooperative_tensor() const {
    return {};
  }
  template <class LeftTensor, class RightTensor, class OfSums>
  metal::cooperative_tensor<OfSums, 16> get_destination_cooperative_tensor() const {
    static_assert(__is_same(LeftTensor, Left) && __is_same(RightTensor, Right),
                  "these are the factors' types");
    return {};
  }

  void run(Left& left, Right& right, Sums& sums) const {
#ifdef EMULATOR_ENTRY_POINT
    temper::emulator::TensorElements own;
    own.transposes_right = kKind == matmul2d_descriptor::kTransposesRight;
    for (int e = 0; e < 16; ++e) {
      own.left[e % 8] = float(left[e % 8]);
      own.right[e] = float(right[e]);
      own.sums[e] = sums[e];
    }
    temper::emulator::collective(temper::emulator::multiply_tensors, &own);
    for (int e = 0; e < 16; ++e) sums[e] = own.sums[e];
#else
    using metal::__Vector;
    sums =
        as_type<Sums>(metal::__matmul2d(as_type<__Vector<uint, 4> >(left), as_type<__Vector<uint, 8> >(right),
                                        as_type<__Vector<float, 16> >(sums)));
#endif
  }
};

}  // namespace tensor_ops
}  // namespace mpp
