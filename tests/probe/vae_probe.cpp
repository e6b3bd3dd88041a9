// vae_probe FOLDER DEVICE WIDTH HEIGHT [IN OUT]: runs a VAE in both directions, for comparison with
// diffusers. IN (safetensors) has "image", u8 [height, width, 3], and "latents". OUT gets "mean" and
// "deviation" of the first and "image" of the second. Without them, it only measures. Bytes and seconds go
// to standard output.

#include "backend/devices/devices.h"
#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/stopwatch.h"
#include "formats/safetensors.h"
#include "models/vae/vae.h"

namespace temper {
namespace {

template <class Coder>
Json measured(Backend& backend, const Path& folder, std::span<const Size> sizes) {
  const int64_t before = backend.requested_bytes(), allocations = backend.allocation_count();
  const int64_t workspace = backend.count_only([&] { const Coder coder(backend, folder, sizes); });
  TEMPER_ASSERT(backend.allocation_count() == allocations);
  return {{"weights", backend.requested_bytes() - before}, {"workspace", workspace}};
}

template <class Work>
auto timed(Backend& backend, Json& report, const Work& work) {
  const int64_t allocations = backend.allocation_count();
  const Stopwatch stopwatch;
  auto result = work();
  report["seconds"] = stopwatch.seconds();
  TEMPER_ASSERT(backend.allocation_count() == allocations);
  return result;
}

void probe_vae(const std::vector<std::string>& arguments) {
  const Path folder = arguments[0];
  const auto backend = open_device({.device = arguments[1]});
  const Size size{std::stoll(arguments[2]), std::stoll(arguments[3])};
  const std::span sizes(&size, 1);
  Json report{{"encoder", measured<VaeEncoder>(*backend, folder, sizes)},
              {"decoder", measured<VaeDecoder>(*backend, folder, sizes)}};
  if (arguments.size() > 4) {
    const TensorMap given = read_safetensors(arguments[4]);
    const auto* const rgb = static_cast<const uint8_t*>(given.at("image").data);
    const Image original{size, {rgb, rgb + given.at("image").count()}};
    const std::vector<float> latents = given.at("latents").to_floats();
    const int64_t before = backend->requested_bytes();
    const VaeEncoder encoder(*backend, folder, sizes);
    const VaeDecoder decoder(*backend, folder, sizes);
    report["loaded"] = backend->requested_bytes() - before;
    const LatentDistribution encoded =
        timed(*backend, report["encoder"], [&] { return encoder.encode(original); });
    const Image decoded = timed(*backend, report["decoder"], [&] { return decoder.decode(latents, size); });

    const vae::Config shape = vae::read_config(folder);
    const std::vector sides{size.height / shape.reduction(), size.width / shape.reduction(),
                            shape.latent_channels};
    write_safetensors(arguments[5],
                      {{"mean", HostTensor::from_floats(encoded.mean, sides)},
                       {"deviation", HostTensor::from_floats(encoded.deviation, sides)},
                       {"image", {DType::kU8, {size.height, size.width, 3}, decoded.rgb.data()}}});
  }
  fmt::print("{}\n", to_text(report));
}

}  // namespace
}  // namespace temper

int main(int argc, char** argv) try {
  if (argc != 5 && argc != 7)
    throw std::runtime_error("usage: vae_probe FOLDER DEVICE WIDTH HEIGHT [IN OUT]");
  temper::probe_vae({argv + 1, argv + argc});
  return 0;
} catch (const std::exception& error) {
  temper::log_line(error.what());
  return 1;
}
