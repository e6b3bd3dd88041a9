#pragma once

#include <functional>
#include <map>

#include "checkpoints/weights.h"

namespace temper {

// Hashes the tensors that a model takes while it loads. Large ones are sampled: the hash tells one model from
// another, not a sound file from a damaged one.
class FingerprintedWeights final : public Weights {
 public:
  using Check = std::function<void(const std::string& fingerprint)>;  // called by finish()

  explicit FingerprintedWeights(std::unique_ptr<Weights> source, Check check = nullptr)
      : source_(std::move(source)), check_(std::move(check)) {}

  bool has(const std::string& name) const override { return source_->has(name); }
  DType type_of(const std::string& name) const override { return source_->type_of(name); }
  HostTensor take(const std::string& name, const std::vector<int64_t>& shape) override;
  void finish() override;

  std::string fingerprint() const;
  static std::string fingerprint(const TensorMap& tensors);

 private:
  std::unique_ptr<Weights> source_;
  Check check_;
  std::map<std::string, std::string> samples_;
};

}  // namespace temper
