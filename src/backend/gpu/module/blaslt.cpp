#include "backend/gpu/module/blaslt.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/integers.h"

namespace temper::gpu::blaslt {
namespace {

constexpr size_t kWorkspaceBytes = 32 * kMiB;

alignas(16) constexpr float kNoScales = 0;

// A row-major matrix, which to the library is its own transpose.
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

class BlasLt final : public Library {
 public:
  BlasLt(Api api, Dialect dialect, ModuleDriver& driver, Owned handle)
      : api_(std::move(api)), dialect_(std::move(dialect)), driver_(driver), handle_(std::move(handle)) {}

  std::string name() const override { return dialect_.name; }
  bool takes(const ops::Op& op) const override {
    return std::holds_alternative<ops::Fp8Matmul>(op) ? dialect_.fp8.has_value() : suits(op);
  }
  int64_t workspace_bytes(const ops::Op& /*op*/) const override { return kWorkspaceBytes; }
  bool may_refuse() const override { return !dialect_.checks_kernels; }
  void dry_run(const ops::Op& op) override { wanted_.insert(product_of(op).value()); }

  std::vector<Failure> prepare() override {
    std::vector<Failure> failures;
    for (const Product& product : std::exchange(wanted_, {})) {
      try {
        first_choice_for(product);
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
    if (multiply(first_choice_for(product)) != 0) check(multiply(algorithm_for(product)), "multiply");
  }

 private:
  struct Descriptors {
    Owned product, a, b, addend, out;
  };

  void check(int status, std::string_view action) const {
    if (status != 0) fail("{} cannot {}: {}", name(), action, dialect_.status_text(status));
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
    const Fp8Constants* fp8 = product.fp8 && dialect_.fp8 ? &*dialect_.fp8 : nullptr;
    const int factors = fp8 != nullptr ? fp8->e4m3 : dialect_.bf16,
              results = product.f32 ? dialect_.f32 : dialect_.bf16;
    Descriptors of{make(api_.create_product, api_.destroy_product, dialect_.compute_in_f32, dialect_.f32),
                   layout(product.a, factors), layout(product.b, factors), layout(product.addend, results),
                   layout(product.out, results)};
    set(api_.set_product, of.product, dialect_.transpose_a,
        product.layout == ops::Layout::kNT ? dialect_.transposed : dialect_.as_stored);
    set(api_.set_product, of.product, dialect_.transpose_b,
        product.layout == ops::Layout::kTN ? dialect_.transposed : dialect_.as_stored);
    if (fp8 == nullptr) return of;
    set(api_.set_product, of.product, fp8->fast_sums, int8_t{1});
    for (const int mode : {fp8->scale_mode_a, fp8->scale_mode_b})
      set(api_.set_product, of.product, mode, fp8->scale_for_each_row);
    set(api_.set_product, of.product, fp8->scales_of_a, b_scales);
    set(api_.set_product, of.product, fp8->scales_of_b, a_scales);
    return of;
  }

  // hipBLASLt runs whatever kernel it is given, so it is asked about each count of tokens.
  const Algorithm& first_choice_for(const Product& product) {
    return algorithm_for(dialect_.checks_kernels ? representative_of(product) : product);
  }

  // The library's first suggestion: under sustained load, timing cuBLASLt's next few gains nothing.
  const Algorithm& algorithm_for(const Product& product) {
    if (const auto known = algorithms_.find(product); known != algorithms_.end()) return known->second;
    driver_.stream();  // makes the context current
    if (!handle_) handle_ = make(api_.create, api_.destroy);
    const Descriptors of = describe(product);
    const Owned preference = make(api_.create_preference, api_.destroy_preference);
    set(api_.set_preference, preference, dialect_.max_workspace, kWorkspaceBytes);
    for (const auto& [attribute, value] : dialect_.preferences)
      set(api_.set_preference, preference, attribute, value);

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
  Dialect dialect_;
  ModuleDriver& driver_;
  Owned handle_;
  std::set<Product> wanted_;
  std::map<Product, Algorithm> algorithms_;
};

}  // namespace

bool suits(const ops::Op& op) { return std::holds_alternative<ops::Matmul>(op) && product_of(op); }

std::shared_ptr<Library> open(const Api& api, Dialect dialect, ModuleDriver& driver, Owned handle) {
  return std::make_shared<BlasLt>(api, std::move(dialect), driver, std::move(handle));
}

}  // namespace temper::gpu::blaslt
