#include "checkpoints/fingerprint.h"

#include <fmt/format.h>

#include "base/digest.h"

namespace temper {
namespace {

constexpr size_t kSamplesOfATensor = 16;
constexpr size_t kSampleBytes = 4096;

std::string sample_of(const HostTensor& tensor) {
  const std::string_view bytes = tensor.view();
  if (bytes.size() <= kSamplesOfATensor * kSampleBytes) return digest(bytes);
  std::string samples;
  for (size_t i = 0; i < kSamplesOfATensor; ++i)
    samples += bytes.substr((bytes.size() - kSampleBytes) * i / (kSamplesOfATensor - 1), kSampleBytes);
  return digest(samples);
}

}  // namespace

HostTensor FingerprintedWeights::take(const std::string& name, const std::vector<int64_t>& shape) {
  HostTensor tensor = source_->take(name, shape);
  samples_[name] = sample_of(tensor);
  return tensor;
}

void FingerprintedWeights::finish() {
  source_->finish();
  if (check_) check_(fingerprint());
}

std::string FingerprintedWeights::fingerprint(const TensorMap& tensors) {
  FingerprintedWeights seen(nullptr);
  for (const auto& [name, tensor] : tensors) seen.samples_[name] = sample_of(tensor);
  return seen.fingerprint();
}

std::string FingerprintedWeights::fingerprint() const {
  std::string all;
  for (const auto& [name, sample] : samples_) all += fmt::format("{} {}\n", name, sample);
  return digest(all);
}

}  // namespace temper
