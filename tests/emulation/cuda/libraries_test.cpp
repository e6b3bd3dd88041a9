// The stand-ins for cuBLASLt and cuDNN catch the mistakes that they are there for.

#include "backend/gpu/cuda/cublas_api.h"
#include "backend/gpu/cuda/cuda.h"
#include "backend/gpu/cuda/cudnn_graph.h"
#include "backend/gpu/module/blaslt_api.h"
#include "backend/gpu/module/module_driver.h"
#include "base/error.h"
#include "support/support.h"

namespace temper::gpu::cuda {
namespace {

class StandIn : public ::testing::Test {
 protected:
  void SetUp() override { stream = dynamic_cast<ModuleDriver&>(*driver).stream(); }

  char* at(int64_t offset) const { return static_cast<char*>(memory.get()) + offset; }

  // Empty if the queued work succeeds.
  std::string fault() {
    ::testing::internal::CaptureStderr();
    try {
      driver->wait();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the emulator has said why
    }
    return ::testing::internal::GetCapturedStderr();
  }

  static constexpr int64_t kBytes = 4096;
  std::unique_ptr<Driver> driver = open(0);
  std::shared_ptr<void> memory = driver->allocate(kBytes);
  void* stream = nullptr;
};

// [8, 16] times [16, 8], in bf16.
struct Product {
  int64_t a_stride = 8;
  int transpose_a = cublas::kAsStored;
  int64_t out_offset = 1024;
  size_t workspace_bytes = 256;
};

class Cublas : public StandIn {
 protected:
  // What the stand-in complains of.
  std::string complaint(const Product& product) {
    using namespace cublas;
    void *handle{}, *matmul{}, *a{}, *b{}, *out{}, *preference{};
    const uint64_t allowed = 256;
    const uint32_t alignment = 16;
    const float one = 1, zero = 0;
    blaslt::Suggestion best{};
    int count = 0;
    ::testing::internal::CaptureStderr();
    api.create(&handle);
    api.create_product(&matmul, kComputeInFloat, kFloat);
    api.set_product(matmul, kTransposeA, &product.transpose_a, sizeof(int));
    api.create_layout(&a, kBfloat16, 8, 16, product.a_stride);
    api.create_layout(&b, kBfloat16, 16, 8, 16);
    api.create_layout(&out, kBfloat16, 8, 8, 8);
    api.create_preference(&preference);
    api.set_preference(preference, kMaxWorkspace, &allowed, sizeof(allowed));
    for (const int operand : {kAlignmentA, kAlignmentB, kAlignmentC, kAlignmentD})
      api.set_preference(preference, operand, &alignment, sizeof(alignment));
    api.suggest(handle, matmul, a, b, out, out, preference, 1, &best, &count);
    api.multiply(handle, matmul, &one, at(0), a, at(512), b, &zero, at(product.out_offset), out,
                 at(product.out_offset), out, &best.algorithm, at(2048), product.workspace_bytes, stream);
    for (void* layout : {a, b, out}) {
      if (layout != nullptr) api.destroy_layout(layout);
    }
    api.destroy_preference(preference);
    api.destroy_product(matmul);
    api.destroy(handle);
    const std::string said = ::testing::internal::GetCapturedStderr();
    return said + fault();
  }

  blaslt::Api api{SharedLibrary::open("libcublasLt.so.13").value(), "cublasLt"};
};

TEST_F(Cublas, RefusesWrongStridesTransposesAlignmentAndWorkspace) {
  EXPECT_EQ(complaint({}), "");
  EXPECT_THAT(complaint({.a_stride = 4}), HasSubstr("leading dimension of 4"));
  EXPECT_THAT(complaint({.transpose_a = cublas::kTransposed}), HasSubstr("[16, 8] times [16, 8]"));
  EXPECT_THAT(complaint({.out_offset = 1032}), HasSubstr("not aligned to 16"));
  EXPECT_THAT(complaint({.workspace_bytes = 128}), HasSubstr("needs 256 bytes"));
  EXPECT_THAT(complaint({.a_stride = kBytes}), HasSubstr("A leaves its buffer"));
}

class Cudnn : public StandIn {
 protected:
  // Builds the graph of a product with b [16, 8].
  void describe(const cudnn::Value& a) const {
    using namespace cudnn;
    Graph graph(api);
    graph.matmul(graph.tensor(a), graph.tensor({.type = kBfloat16, .sizes = {1, 1, 16, 8}, .slot = 1}), {},
                 {.type = kBfloat16, .sizes = {1, 1, 8, 8}, .slot = 2});
  }

  cudnn::Api api{SharedLibrary::open("libcudnn.so.9").value()};
};

TEST_F(Cudnn, RefusesWrongStridesTransposesAndAttributes) {
  using namespace cudnn;
  describe({.type = kBfloat16, .sizes = {1, 1, 8, 16}, .slot = 0});
  EXPECT_THAT(error_of([&] { describe({.type = kBfloat16, .sizes = {1, 1, 16, 8}, .slot = 0}); }),
              HasSubstr("do not agree"));
  EXPECT_THAT(error_of([&] { describe({kBfloat16, {1, 1, 8, 16}, {160, 160, 20, 1}, 0}); }),
              HasSubstr("multiples of 16 bytes"));
  EXPECT_THAT(error_of([&] { Descriptor(api, kTensor).set(kTensorId, kAsDataType, 1); }),
              HasSubstr("cannot be 1 of type"));
  EXPECT_THAT(error_of([&] { Descriptor(api, kMatmul).finish(); }), HasSubstr("was not set"));
}

}  // namespace
}  // namespace temper::gpu::cuda
