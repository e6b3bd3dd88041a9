#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "backend/devices/kernel_list.h"
#include "backend/gpu/launchers/launcher.h"
#include "backend/gpu/metal/metal.h"
#include "base/integers.h"
#include "msl/msl_check.h"
#include "support/support.h"

namespace temper {
namespace {

gpu::Chip apple(bool matrix_unit, bool tensor_tiles = false) {
  gpu::Chip chip = gpu::metal::typical_chip(tensor_tiles);
  chip.matrix_unit = matrix_unit;
  return chip;
}

// Each distinct text of the op table, with every kind of tile.
const std::vector<std::string>& table_sources() {
  static const std::vector<std::string> sources = [] {
    std::set<std::string> distinct;
    for (const gpu::Chip& chip : {apple(true), apple(false), apple(true, true)}) {
      for (const gpu::KernelText& text : kernels_of_table(chip, gpu::metal::prelude(chip.tensor_tiles)))
        distinct.insert(text.source);
    }
    return std::vector(distinct.begin(), distinct.end());
  }();
  return sources;
}

std::string first_source_with(std::string_view part) {
  const auto found = std::ranges::find_if(
      table_sources(), [&](const std::string& source) { return source.find(part) != std::string::npos; });
  return found != table_sources().end() ? *found : "";
}

std::string check(const std::string& source) { return check_msl({&source, 1}); }

TEST(Msl, EveryKernelOfTheOpTablePasses) {
  EXPECT_NE(first_source_with("simdgroup_multiply_accumulate"), "");
  EXPECT_NE(first_source_with("plain_tiles.h"), "");
  EXPECT_NE(first_source_with("matmul2d"), "");
  EXPECT_NE(first_source_with("#define HEAD_SIZE 256\n"), "");
  EXPECT_EQ(check_msl(table_sources()), "");
}

TEST(Msl, TheProbePasses) {
  for (const bool tensor_tiles : {false, true})
    EXPECT_EQ(check(gpu::metal::probe_text(tensor_tiles).source), "");
}

// Block shapes change with the head size, so the largest head need not take the most group memory.
TEST(Msl, AttentionFitsAtEveryHeadSize) {
  std::set<std::string> distinct;
  for (const gpu::Chip& chip : {apple(true), apple(true, true)}) {
    gpu::Queue queue{
        chip, [&](const gpu::Dispatch& dispatch, auto...) {
          distinct.insert(
              gpu::kernel_text(dispatch.kernel, chip, gpu::metal::prelude(chip.tensor_tiles)).source);
        }};
    for (int64_t head_size = 16; head_size <= 256; head_size += 16) {
      const Tensor head = queue.scratch(DType::kBF16, 8, head_size);
      ops::AttentionBackward op;
      op.forward.q = op.forward.k = op.forward.v = op.forward.out = head;
      op.grad_out = op.grad_q = op.grad_k = op.grad_v = head;
      op.forward.key_begin = op.forward.key_end = queue.scratch(DType::kI32, 1, 8);
      op.forward.log_sum_exp = queue.scratch(DType::kF32, 1, 8);
      op.forward.head_size = head_size;
      gpu::launch_op(queue, op.forward);
      gpu::launch_op(queue, op);
    }
  }
  const std::vector sources(distinct.begin(), distinct.end());
  EXPECT_EQ(check_msl(sources), "");
}

TEST(MslPlanted, GroupMemoryEndsAt32Kb) {
  const auto with_group_memory = [](int64_t bytes) {
    constexpr std::string_view kReduction = "struct Reduction {";
    std::string source = first_source_with("typedef Reduction Shared;");
    const std::string more = fmt::format("char more[{} - kWaves * sizeof(float)];", bytes);
    return source.insert(source.find(kReduction) + kReduction.size(), more);
  };
  EXPECT_EQ(check(with_group_memory(32 * kKiB)), "");
  EXPECT_THAT(check(with_group_memory(33 * kKiB)), HasSubstr("too much group memory"));
}

struct Mistake {
  const char* name;
  const char* code;
  const char* finding;
};

constexpr Mistake kMistakes[] = {
    {"PointerWithoutSpace", "FUNCTION float f(const float* x) { return *x; }", "no address space"},
    {"ReferenceWithoutSpace", "FUNCTION void f(Vec8& vec) { vec.value[0] = 0.0F; }", "no address space"},
    {"LocalPointerWithoutSpace", "FUNCTION void f(DEVICE int* x) { int* at = x; *at = 0; }",
     "no address space"},
    {"MemberWithoutSpace", "struct View { const float* data; };", "no address space"},
    {"ResultWithoutSpace", "FUNCTION int* f(DEVICE int* x) { return x; }", "no address space"},
    {"CastWithoutSpace", "FUNCTION int f(DEVICE float* x) { return *(int*)x; }", "no address space"},
    {"TemplateWithoutSpace", "template <typename Value> FUNCTION void f(Value* x) { *x = 0; }",
     "no address space"},
    {"AutoWithoutSpace", "FUNCTION void f(DEVICE int* x) { auto& y = *x; y = 0; }", "no address space"},
    {"ReferenceToPointer", "FUNCTION void f(DEVICE int*& x) { ++x; }", "no address space"},
    {"DeviceAsLocal", "FUNCTION void f(DEVICE TileC* c, TileA a, TileB b) { multiply_add(*c, a, b); }",
     "no matching function"},
    {"ArrayParameter", "FUNCTION float f(float x[8]) { return x[0]; }", "an array parameter"},
    {"WrongSpace", "FUNCTION float f(GROUP const float* x) { return load_one(x); }", "no matching function"},
    {"CastBetweenSpaces", "FUNCTION int f(GROUP float* x) { return *reinterpret_cast<DEVICE int*>(x); }",
     "is not allowed"},
    {"OldCastBetweenSpaces", "FUNCTION int f(GROUP int* x) { return *(DEVICE int*)x; }", "a cast between"},
    {"ChoiceBetweenSpaces", "FUNCTION int f(GROUP int* x, DEVICE int* y) { return *(*x ? x : y); }",
     "planted:1:"},
    {"GroupMemoryInAFunction", "FUNCTION void f() { GROUP int x[4]; x[0] = 0; }",
     "automatic variable qualified with an address space"},
    {"Lambda", "FUNCTION int f() { return [] { return 1; }(); }", "a lambda"},
    {"Double", "FUNCTION float f(float x) { return double(x); }", "poisoned"},
    {"DoubleLiteral", "FUNCTION float f(float x) { return x * 0.1; }", "a double literal"},
    {"LongLong", "FUNCTION int f(long long x) { return int(x); }", "long long"},
    {"LongLongLiteral", "FUNCTION long f(int x) { return x * 8ULL; }", "long long"},
    {"MemberFunction", "struct S { int x; int get() const { return x; } };", "a member function"},
    {"Constructor", "struct S { int x; S() : x(0) {} };", "a member function"},
    {"MemberInitialiser", "struct S { int x = 0; };", "a member with an initialiser"},
    {"Inheritance", "struct S : Vec8 {};", "inheritance"},
    {"StaticLocal", "FUNCTION int f() { static int calls; return ++calls; }", "a static local"},
    {"ConstantOutsideFunctions", "constexpr int kSize = 4;", "a variable outside functions"},
    {"Goto", "FUNCTION void f() { goto end; end:; }", "poisoned"},
    {"ReservedHalf", "FUNCTION int f(int x) { const int half = x / 2; return half; }", "cannot combine"},
    {"ReservedThread", "FUNCTION int f(Thread thread) { return thread.lane; }", "expected expression"},
    {"ReservedFragment", "FUNCTION int f(int fragment) { return fragment; }", "poisoned"},
    {"ReservedTypeName", "FUNCTION int quad(int x) { return x / 4; }", "redefinition of 'quad'"},
    {"MacroOfApples", "#define INFINITY 1e38F", "poisoned"},
    {"Expf", "FUNCTION float f(float x) { return expf(x); }", "undeclared identifier 'expf'"},
    {"CudaBuiltIn", "FUNCTION void f() { __syncthreads(); }", "undeclared identifier '__syncthreads'"},
    {"StandardLibrary", "#include <cstdint>", "'cstdint' file not found"},
    {"Cxx17", "FUNCTION void f() { if constexpr (WAVE == 32) barrier(); }", "C++17 extension"},
    {"Narrowing", "FUNCTION Place f(float x) { const Place p = {x, 0}; return p; }", "cannot be narrowed"},
    {"UnknownAttribute", "kernel void f(unsigned i [[thread_index_in_wave]]) {}", "unknown attribute"},
    {"TooManyBuffers", "kernel void f(BUFFER(31, float)) {}", "31 buffer slots"},
};

void PrintTo(const Mistake& mistake, std::ostream* out) { *out << mistake.code; }

class MslMistake : public ::testing::TestWithParam<Mistake> {};

// The text that it is planted in passes on its own.
TEST_P(MslMistake, IsFound) {
  const std::string source =
      gpu::metal::probe_text().source + "#line 1 \"planted\"\n" + GetParam().code + "\n";
  EXPECT_THAT(check(source), HasSubstr(GetParam().finding));
}

INSTANTIATE_TEST_SUITE_P(Planted, MslMistake, ::testing::ValuesIn(kMistakes),
                         [](const auto& test) { return test.param.name; });

TEST(MslPlanted, AConstantNamedLikeATemplateParameterOfApplesIsFound) {
  EXPECT_THAT(check("#define N 64\n" + gpu::metal::probe_text().source), HasSubstr("metal_stdlib"));
}

}  // namespace
}  // namespace temper
