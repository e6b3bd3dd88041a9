#pragma once

// How a Metal kernel gets its arguments. shader_compiler.cpp turns each parameter's attribute into a further
// parameter of one of the tag types here, so that the prelude's own attributes decide what goes where.

#include "emulation/core/device.h"
#include "emulation/metal/signature.h"

typedef unsigned uint2 __attribute__((ext_vector_type(2)));
typedef unsigned uint3 __attribute__((ext_vector_type(3)));
typedef unsigned uint4 __attribute__((ext_vector_type(4)));

namespace temper {
namespace emulator {

template <int kIndex>
struct buffer {
  static_assert(kIndex >= 0 && kIndex < kBufferSlots, "'buffer' attribute parameter is out of bounds");
};
struct threadgroup_position_in_grid {};
struct simdgroup_index_in_threadgroup {};
struct thread_index_in_simdgroup {};

template <class Type, class Tag>
struct Argument;

template <class Type, int kIndex>
struct Argument<Type*, buffer<kIndex>> {
  static Type* get(void* const* slots) { return static_cast<Type*>(slots[kIndex]); }
  static constexpr void describe(Signature& signature) {
    signature.slots[kIndex] = {sizeof(Type), alignof(Type)};
  }
};

template <class Type, int kIndex>
struct Argument<Type&, buffer<kIndex>> : Argument<Type*, buffer<kIndex>> {
  static Type& get(void* const* slots) { return *static_cast<Type*>(slots[kIndex]); }
};

struct BuiltIn {
  static constexpr void describe(Signature& /*signature*/) {}
};

template <>
struct Argument<uint3, threadgroup_position_in_grid> : BuiltIn {
  static uint3 get(void* const* /*slots*/) {
    return {position().group[0], position().group[1], position().group[2]};
  }
};

template <>
struct Argument<unsigned, simdgroup_index_in_threadgroup> : BuiltIn {
  static unsigned get(void* const* /*slots*/) { return position().wave; }
};

template <>
struct Argument<unsigned, thread_index_in_simdgroup> : BuiltIn {
  static unsigned get(void* const* /*slots*/) { return position().lane; }
};

// Goes through a kernel's parameters, a value and its tag at a time.
template <class... Types>
struct Binder {
  static constexpr void describe(Signature& /*signature*/) {}

  template <class Kernel, class... Bound>
  static void call(Kernel kernel, void* const* /*slots*/, Bound&&... bound) {
    kernel(bound...);
  }
};

template <class Type, class Tag, class... Rest>
struct Binder<Type, Tag, Rest...> {
  static constexpr void describe(Signature& signature) {
    Argument<Type, Tag>::describe(signature);
    Binder<Rest...>::describe(signature);
  }

  template <class Kernel, class... Bound>
  static void call(Kernel kernel, void* const* slots, Bound&&... bound) {
    Binder<Rest...>::call(kernel, slots, bound..., Argument<Type, Tag>::get(slots), Tag{});
  }
};

template <class Function, Function* kKernel>
struct MetalKernel;

template <class... Types, void (*kKernel)(Types...)>
struct MetalKernel<void(Types...), kKernel> {
  static void call(void* const* slots) { Binder<Types...>::call(kKernel, slots); }

  static constexpr Signature describe(const char* name, int max_threads, unsigned group_bytes) {
    Signature signature{{name, &call, max_threads, 0, {}}, group_bytes, {}};
    Binder<Types...>::describe(signature);
    return signature;
  }
};

}  // namespace emulator
}  // namespace temper
