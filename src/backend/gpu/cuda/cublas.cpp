#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "backend/gpu/cuda/cublas_api.h"
#include "backend/gpu/cuda/libraries.h"
#include "base/error.h"
#include "base/integers.h"

namespace temper::gpu::cuda {
namespace cublas {
namespace {

using Owned = std::unique_ptr<void, int (*)(void*)>;

constexpr size_t kWorkspaceBytes = 32 * kMiB;
// FP8 with a scale for each row came in this version, and only for sm_90.
constexpr size_t kFirstWithRowScales = 120900;

alignas(16) constexpr float kNoScales = 0;

// A row-major matrix, which to cuBLASLt is its own transpose.
struct Matrix {
  int64_t rows, cols, stride;
  auto operator<=>(const Matrix&) const = default;
};

struct Product {
  ops::Layout layout;
  Matrix a, b, addend, out;
  bool f32;
  bool fp8 = false;
  auto operator<=>(const Product&) const = default;
};

// `main` with the rows or columns of `extra` appended.
Matrix joined(const Tensor& main, const Tensor& extra, bool by_rows) {
  return {main.rows + (by_rows ? extra.rows : 0), main.cols + (by_rows ? 0 : extra.cols), main.stride};
}

Matrix codes_of(const ops::Fp8Rows& matrix) {
  return {matrix.words.rows, matrix.width(), matrix.words.stride * ops::kCodesInWord};
}

// A LoRA product must extend the main one: a second call would round the result twice.
std::optional<Product> product_of(const ops::Op& any) {
  if (const auto* op = std::get_if<ops::Fp8Matmul>(&any)) {
    const Matrix out{op->out.rows, op->out.cols, op->out.stride};
    return Product{ops::Layout::kNT, codes_of(op->a), codes_of(op->b), out, out, false, true};
  }
  const auto* op = std::get_if<ops::Matmul>(&any);
  if (op == nullptr || op->b.type != DType::kBF16) return std::nullopt;
  if (op->extra_a && !(op->joins_a() && op->joins_b())) return std::nullopt;
  const int64_t addend_stride = (op->addend ? op->addend : op->out).stride;
  return Product{op->layout,
                 joined(op->a, op->extra_a, op->layout == ops::Layout::kTN),
                 joined(op->b, op->extra_b, op->layout != ops::Layout::kNT),
                 {op->out.rows, op->out.cols, addend_stride},
                 {op->out.rows, op->out.cols, op->out.stride},
                 op->out.type == DType::kF32};
}

// Choosing a kernel takes cuBLASLt milliseconds, and each step has a count of tokens of its own. So counts
// that are close share the kernel for the largest of them, which is odd and promises no alignment.
Product representative_of(Product product) {
  const bool across = product.layout == ops::Layout::kTN;
  const int64_t tokens = product.a.rows, unit = tokens < 512 ? 32 : tokens < 2048 ? 64 : 256;
  if (tokens < unit || tokens % unit == 0) return product;
  product.a.rows = round_up(tokens, unit) - 1;
  if (across) product.b.rows = product.a.rows;
  if (!across) product.addend.rows = product.out.rows = product.a.rows;
  return product;
}

// out = scale * a b + addend
struct Operands {
  const Tensor &a, &b, &out;
  const Tensor* addend;  // may be null, or `out`
  float scale = 1;
  const void *a_scales = nullptr, *b_scales = nullptr;
};

Operands operands_of(const ops::Op& any) {
  if (const auto* op = std::get_if<ops::Fp8Matmul>(&any))
    return {op->a.words,
            op->b.words,
            op->out,
            op->accumulate ? &op->out : nullptr,
            1,
            address_of(op->a.scales),
            address_of(op->b.scales)};
  const auto& op = std::get<ops::Matmul>(any);
  const Tensor* kept = op.accumulate ? &op.out : nullptr;
  return {op.a, op.b, op.out, op.addend ? &op.addend : kept, op.scale};
}

class Cublas final : public Library {
 public:
  Cublas(const SharedLibrary& library, ModuleDriver& driver) : api_{library}, driver_(driver) {}

  std::string name() const override { return "cuBLASLt " + dotted_version(api_.version()); }
  bool takes(const ops::Op& op) const override {
    if (!std::holds_alternative<ops::Fp8Matmul>(op)) return suits_cublas(op);
    return driver_.chip().target == "sm_90" && api_.version() >= kFirstWithRowScales;
  }
  int64_t workspace_bytes(const ops::Op& /*op*/) const override { return kWorkspaceBytes; }
  void dry_run(const ops::Op& op) override { wanted_.insert(product_of(op).value()); }

  std::vector<Failure> prepare() override {
    std::vector<Failure> failures;
    for (const Product& product : std::exchange(wanted_, {})) {
      try {
        algorithm_for(representative_of(product));
      } catch (const Error& error) {
        const std::string_view op = product.fp8 ? ops::Fp8Matmul::kInfo.name : ops::Matmul::kInfo.name;
        if (std::ranges::count(failures, op, &Failure::op) == 0) failures.push_back({op, error.what()});
      }
    }
    return failures;
  }

  // Column-major, the product is out^T = b^T a^T.
  void run(const ops::Op& any, BufferView workspace) override {
    const Operands op = operands_of(any);
    const Product product = product_of(any).value();
    const Descriptors of = describe(product, op.a_scales, op.b_scales);
    const float keep = op.addend != nullptr ? 1 : 0;
    const auto multiply = [&](const Algorithm& algorithm) {
      return api_.multiply(handle_.get(), of.product.get(), &op.scale, address_of(op.b), of.b.get(),
                           address_of(op.a), of.a.get(), &keep,
                           address_of(op.addend != nullptr ? *op.addend : op.out), of.addend.get(),
                           address_of(op.out), of.out.get(), &algorithm, address_of(workspace),
                           kWorkspaceBytes, driver_.stream());
    };
    // Nothing promises that a kernel serves another count of tokens.
    if (multiply(algorithm_for(representative_of(product))) != 0)
      check(multiply(algorithm_for(product)), "multiply");
  }

 private:
  struct Descriptors {
    Owned product, a, b, addend, out;
  };

  void check(int status, std::string_view action) const {
    if (status != 0) fail("{} cannot {}: {}", name(), action, api_.status_text(status));
  }

  template <class Create, class... Args>
  Owned make(Create create, int (*destroy)(void*), Args... args) const {
    void* made = nullptr;
    check(create(&made, args...), "start");
    return {made, destroy};
  }

  template <class Value>
  void set(decltype(Api::set_product) setter, const Owned& owner, int attribute, Value value) const {
    check(setter(owner.get(), attribute, static_cast<const void*>(&value), sizeof(value)),
          "describe a product");
  }

  // To choose a kernel, the scales need only be aligned.
  Descriptors describe(const Product& product, const void* a_scales = &kNoScales,
                       const void* b_scales = &kNoScales) const {
    const auto layout = [&](const Matrix& matrix, int type) {
      return make(api_.create_layout, api_.destroy_layout, type, matrix.cols, matrix.rows, matrix.stride);
    };
    Descriptors of{make(api_.create_product, api_.destroy_product, kComputeInFloat, kFloat),
                   layout(product.a, product.fp8 ? kE4M3 : kBfloat16),
                   layout(product.b, product.fp8 ? kE4M3 : kBfloat16),
                   layout(product.addend, product.f32 ? kFloat : kBfloat16),
                   layout(product.out, product.f32 ? kFloat : kBfloat16)};
    set(api_.set_product, of.product, kTransposeA,
        product.layout == ops::Layout::kNT ? kTransposed : kAsStored);
    set(api_.set_product, of.product, kTransposeB,
        product.layout == ops::Layout::kTN ? kTransposed : kAsStored);
    if (!product.fp8) return of;
    set(api_.set_product, of.product, kFastSums, int8_t{1});
    for (const int mode : {kScaleModeA, kScaleModeB})
      set(api_.set_product, of.product, mode, kScaleForEachRow);
    set(api_.set_product, of.product, kScalesOfA, b_scales);
    set(api_.set_product, of.product, kScalesOfB, a_scales);
    return of;
  }

  // cuBLASLt's first suggestion: under sustained load, timing the next few gains nothing.
  const Algorithm& algorithm_for(const Product& product) {
    if (const auto known = algorithms_.find(product); known != algorithms_.end()) return known->second;
    driver_.stream();  // makes the context current
    if (!handle_) handle_ = make(api_.create, api_.destroy);
    const Descriptors of = describe(product);
    const Owned preference = make(api_.create_preference, api_.destroy_preference);
    set(api_.set_preference, preference, kMaxWorkspace, kWorkspaceBytes);
    // The other split-K reductions round each partial sum to the output's type.
    set(api_.set_preference, preference, kReductionSchemes, kReduceInWorkspace);
    for (const int operand : {kAlignmentA, kAlignmentB, kAlignmentC, kAlignmentD})
      set(api_.set_preference, preference, operand, 16);

    Suggestion best{};
    int count = 0;
    check(api_.suggest(handle_.get(), of.product.get(), of.b.get(), of.a.get(), of.addend.get(), of.out.get(),
                       preference.get(), 1, &best, &count),
          "choose a kernel");
    if (count == 0)
      fail("{} has no kernel for a [{}, {}] product", name(), product.out.rows, product.out.cols);
    return algorithms_[product] = best.algorithm;
  }

  Api api_;
  ModuleDriver& driver_;
  Owned handle_{nullptr, nullptr};
  std::set<Product> wanted_;
  std::map<Product, Algorithm> algorithms_;
};

}  // namespace
}  // namespace cublas

bool suits_cublas(const ops::Op& op) {
  return std::holds_alternative<ops::Matmul>(op) && cublas::product_of(op);
}

std::shared_ptr<Library> open_cublas(const SharedLibrary& library, ModuleDriver& driver) {
  return std::make_shared<cublas::Cublas>(library, driver);
}

}  // namespace temper::gpu::cuda
