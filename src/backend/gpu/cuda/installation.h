#pragma once

#include <string>
#include <vector>

namespace temper::gpu::cuda {

constexpr int kOldestMajorVersion = 12;

// The names to try for one of NVIDIA's libraries that are no part of the driver, such as "libnvrtc.so.13":
// that name itself, then the copies that came with the toolkit, with conda and with pip's packages.
std::vector<std::string> installed_copies(const std::string& file);

// The same for "libnvrtc.so" and the like, in each major version of CUDA that the driver can run, newest
// first.
std::vector<std::string> installed_copies(const std::string& stem, int driver_major_version);

// Loads the files that match `pattern` in the folder of `library`. NVIDIA's libraries open their own parts by
// bare name, which the loader cannot find in a folder off its path unless they are loaded already.
void load_beside(const std::string& library, const std::string& pattern);

// The pip command for a package such as "nvidia-cublas", whose name up to CUDA 12 ends in the version.
std::string pip_command(const std::string& package, int major_version);

}  // namespace temper::gpu::cuda
