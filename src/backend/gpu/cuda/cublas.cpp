#include <algorithm>
#include <iterator>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "backend/gpu/cuda/cublas_api.h"
#include "backend/gpu/cuda/cuda.h"
#include "backend/gpu/cuda/libraries.h"
#include "backend/gpu/kernel_cache.h"
#include "base/error.h"
#include "base/integers.h"
#include "base/random.h"
#include "base/stopwatch.h"

namespace temper::gpu::cuda {
namespace {

using namespace cublas;
using Owned = std::unique_ptr<void, int (*)(void*)>;

constexpr size_t kWorkspaceBytes = 32 * kMiB;

constexpr int kCandidates = 6;
constexpr int kRounds = 4;
constexpr int64_t kLeastTunedFlop = 50'000'000'000;
constexpr int64_t kFlopPerTurn = 1'500'000'000'000;  // 2 ms on an H100
constexpr double kLeastGain = 1.015;
constexpr double kTuningSeconds = 1;

// A row-major matrix, which to cuBLASLt is its own transpose.
struct Matrix {
  int64_t rows, cols, stride;
  auto operator<=>(const Matrix&) const = default;
};

struct Product {
  ops::Layout layout;
  Matrix a, b, out;
  bool f32;
  auto operator<=>(const Product&) const = default;

  int64_t flop() const { return 2 * out.rows * out.cols * (layout == ops::Layout::kTN ? a.rows : a.cols); }

  std::string text() const {
    std::string all = fmt::format("{} {}", static_cast<int>(layout), f32);
    for (const Matrix& each : {a, b, out}) all += fmt::format(" {} {} {}", each.rows, each.cols, each.stride);
    return all;
  }
};

// Memory to time products in. Both factors read the same noise: on zeros a chip draws less power.
class TrialMemory {
 public:
  TrialMemory(Driver& driver, int64_t limit) : driver_(driver), limit_(limit) {}

  // Makes room for `product`, if that is within the limit.
  bool fit(const Product& product) {
    const int64_t factor_bytes =
        2 * std::max(product.a.rows * product.a.stride, product.b.rows * product.b.stride);
    const int64_t result_bytes =
        (product.f32 ? 4 : 2) * product.out.rows * product.out.stride + int64_t{kWorkspaceBytes};
    if (factor_bytes + result_bytes > limit_) return false;
    if (factor_bytes <= factor_bytes_ && result_bytes <= result_bytes_) return true;
    factors_ = results_ = nullptr;
    factors_ = driver_.allocate(factor_bytes_ = factor_bytes);
    results_ = driver_.allocate(result_bytes_ = result_bytes);

    std::vector<uint16_t> noise(kMiB + 8);
    Random random(1);
    for (uint16_t& value : noise) value = (random.next() & 0x81ffU) | 0x3e00U;  // bf16, from 1/8 to 2
    for (int64_t at = 0; at < factor_bytes; at += 2 * std::ssize(noise))
      driver_.write({factors_.get(), at}, noise.data(),
                    std::min<int64_t>(2 * std::ssize(noise), factor_bytes - at));
    return true;
  }

  char* factors() const { return static_cast<char*>(factors_.get()); }
  char* results() const { return static_cast<char*>(results_.get()); }  // after the workspace

 private:
  Driver& driver_;
  int64_t limit_;
  int64_t factor_bytes_ = 0, result_bytes_ = 0;
  std::shared_ptr<void> factors_, results_;
};

// `main` with `extra` as its next rows or columns, if that is where `extra` lies.
std::optional<Matrix> joined(const Tensor& main, const Tensor& extra, bool by_rows) {
  Matrix whole{main.rows, main.cols, main.stride};
  if (!extra) return whole;
  (by_rows ? whole.rows : whole.cols) += by_rows ? extra.rows : extra.cols;
  // By owner, since in a rehearsal the addresses may all be null.
  const bool one_block = !main.buffer.owner_before(extra.buffer) && !extra.buffer.owner_before(main.buffer);
  const int64_t next = main.offset + (by_rows ? main.rows * main.stride : main.cols) * size_of(main.type);
  if (one_block && extra.offset == next && extra.stride == main.stride && whole.cols <= whole.stride)
    return whole;
  return std::nullopt;
}

// Two products apart would round the result twice, so they are left to the portable kernel.
std::optional<Product> product_of(const ops::Op& any) {
  const auto* op = std::get_if<ops::Matmul>(&any);
  if (op == nullptr || op->b.type != DType::kBF16) return std::nullopt;
  const auto a = joined(op->a, op->extra_a, op->layout == ops::Layout::kTN);
  const auto b = joined(op->b, op->extra_b, op->layout != ops::Layout::kNT);
  if (!a || !b) return std::nullopt;
  return Product{
      op->layout, *a, *b, {op->out.rows, op->out.cols, op->out.stride}, op->out.type == DType::kF32};
}

class Cublas final : public Library {
 public:
  Cublas(const SharedLibrary& library, Driver& driver) : api_{library}, driver_(driver) {}

  std::string name() const override { return "cuBLASLt " + dotted_version(api_.version()); }
  bool takes(const ops::Op& op) const override { return suits_cublas(op); }
  int64_t workspace_bytes(const ops::Op& /*op*/) const override { return kWorkspaceBytes; }
  void rehearse(const ops::Op& op) override { rehearsed_.insert(product_of(op).value()); }

  std::vector<Failure> prepare(int64_t spare_bytes) override {
    stream_of(driver_);
    try {
      const std::set<Product> products = std::exchange(rehearsed_, {});
      for (const Product& product : products) algorithm_for(product, describe(product));
      if (environment("TEMPER_TUNE") != "0") tune(products, spare_bytes);
    } catch (const Error& error) {
      return {{ops::name_of(ops::Matmul()), error.what()}};
    }
    return {};
  }

  void run(const ops::Op& any, BufferView workspace) override {
    const auto& op = std::get<ops::Matmul>(any);
    const Product product = product_of(any).value();
    const Descriptors of = describe(product);
    multiply(of, algorithm_for(product, of),
             {address_of(op.a), address_of(op.b), address_of(op.out), address_of(workspace)}, op.scale,
             op.accumulate ? 1 : 0);
  }

 private:
  struct Descriptors {
    Owned product, a, b, out;
  };

  struct Addresses {
    void *a, *b, *out, *workspace;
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
    check(setter(owner.get(), attribute, &value, sizeof(value)), "describe a product");
  }

  Descriptors describe(const Product& product) const {
    const auto layout = [&](const Matrix& matrix, int type) {
      return make(api_.create_layout, api_.destroy_layout, type, matrix.cols, matrix.rows, matrix.stride);
    };
    Descriptors of{make(api_.create_product, api_.destroy_product, kComputeInFloat, kFloat),
                   layout(product.a, kBfloat16), layout(product.b, kBfloat16),
                   layout(product.out, product.f32 ? kFloat : kBfloat16)};
    set(api_.set_product, of.product, kTransposeA,
        product.layout == ops::Layout::kNT ? kTransposed : kAsStored);
    set(api_.set_product, of.product, kTransposeB,
        product.layout == ops::Layout::kTN ? kTransposed : kAsStored);
    return of;
  }

  // Column-major, the product is out^T = b^T a^T.
  void multiply(const Descriptors& of, const Algorithm& algorithm, const Addresses& at, float scale,
                float keep) {
    check(api_.multiply(handle_.get(), of.product.get(), &scale, at.b, of.b.get(), at.a, of.a.get(), &keep,
                        at.out, of.out.get(), at.out, of.out.get(), &algorithm, at.workspace, kWorkspaceBytes,
                        stream_of(driver_)),
          "multiply");
  }

  const Algorithm& algorithm_for(const Product& product, const Descriptors& of) {
    const auto known = algorithms_.find(product);
    if (known != algorithms_.end()) return known->second;
    return algorithms_.emplace(product, suggestions(product, of, 1).front().algorithm).first->second;
  }

  // The best first, by cuBLASLt's own estimate.
  std::vector<Suggestion> suggestions(const Product& product, const Descriptors& of, int most) {
    stream_of(driver_);
    if (!handle_) handle_ = make(api_.create, api_.destroy);
    const Owned preference = make(api_.create_preference, api_.destroy_preference);
    set(api_.set_preference, preference, kMaxWorkspace, kWorkspaceBytes);
    // The other ways to add up the parts of a split k round each part to the output's type.
    set(api_.set_preference, preference, kReductionSchemes, kReduceInWorkspace);
    for (const int operand : {kAlignmentA, kAlignmentB, kAlignmentC, kAlignmentD})
      set(api_.set_preference, preference, operand, 16);

    std::vector<Suggestion> found(most);
    int count = 0;
    check(api_.suggest(handle_.get(), of.product.get(), of.b.get(), of.a.get(), of.out.get(), of.out.get(),
                       preference.get(), most, found.data(), &count),
          "choose a kernel");
    if (count == 0)
      fail("{} has no kernel for a [{}, {}] product", name(), product.out.rows, product.out.cols);
    found.resize(count);
    return found;
  }

  // Times the first few suggestions for large products, and keeps the choice on disk. Products that are out
  // of time keep the first for good, so that the next run gives the same bits.
  void tune(const std::set<Product>& products, int64_t spare_bytes) {
    std::vector<Product> large;
    std::copy_if(products.begin(), products.end(), std::back_inserter(large),
                 [](const Product& each) { return each.flop() >= kLeastTunedFlop; });
    std::stable_sort(large.begin(), large.end(),
                     [](const auto& a, const auto& b) { return a.flop() > b.flop(); });

    const Stopwatch watch;
    TrialMemory memory(driver_, std::min(spare_bytes, driver_.available_bytes() / 2));
    for (const Product& product : large) {
      const Descriptors of = describe(product);
      const std::vector<Suggestion> candidates = suggestions(product, of, kCandidates);
      const std::string key = cache_key({name(), driver_.info().name, product.text()}) + ".choice";
      std::optional<std::string> choice = read_cached(key);
      if (!choice && memory.fit(product)) {
        choice =
            std::to_string(watch.seconds() < kTuningSeconds ? fastest(product, of, candidates, memory) : 0);
        write_cached(key, *choice);
      }
      for (size_t i = 0; i < candidates.size(); ++i) {
        if (choice == std::to_string(i)) algorithms_[product] = candidates[i].algorithm;
      }
    }
  }

  // The candidates take turns without a pause, since under load a chip's clock follows its power.
  size_t fastest(const Product& product, const Descriptors& of, const std::vector<Suggestion>& candidates,
                 TrialMemory& memory) {
    const Addresses at{memory.factors(), memory.factors(), memory.results() + kWorkspaceBytes,
                       memory.results()};
    const int64_t calls = ceil_div(kFlopPerTurn, product.flop());
    const auto turn = [&](size_t i) {
      for (int64_t call = 0; call < calls; ++call) multiply(of, candidates[i].algorithm, at, 1, 0);
    };
    for (size_t i = 0; i < candidates.size(); ++i) turn(i);
    std::vector<std::pair<size_t, Timing>> timings;
    for (int round = 0; round < kRounds; ++round) {
      for (size_t place = 0; place < candidates.size(); ++place) {
        const size_t i = round % 2 == 0 ? place : candidates.size() - 1 - place;
        timings.emplace_back(i, driver_.time([&] { turn(i); }));
      }
    }
    std::vector<double> seconds(candidates.size());
    for (const auto& [i, timing] : timings) seconds[i] += timing();
    seconds[0] /= kLeastGain;
    return std::min_element(seconds.begin(), seconds.end()) - seconds.begin();
  }

  Api api_;
  Driver& driver_;
  Owned handle_{nullptr, nullptr};
  std::set<Product> rehearsed_;
  std::map<Product, Algorithm> algorithms_;
};

}  // namespace

bool suits_cublas(const ops::Op& op) { return product_of(op).has_value(); }

std::shared_ptr<Library> open_cublas(const SharedLibrary& library, Driver& driver) {
  return std::make_shared<Cublas>(library, driver);
}

}  // namespace temper::gpu::cuda
