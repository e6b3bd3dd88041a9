// MTLResidencySet and its descriptor.

#include <utility>

#include "emulation/metal/objects.h"

namespace temper::emulator::objc {
namespace {

ResidencyDescriptor* new_descriptor() {
  require(macos_version() >= 15, "macOS {} has no class MTLResidencySetDescriptor", macos_version());
  return new ResidencyDescriptor;
}

[[maybe_unused]] const bool kDefinesResidency = define({"MTLResidencySetDescriptor",
                                                        typeid(ResidencyDescriptor),
                                                        {{"init", &ResidencyDescriptor::init}},
                                                        {{"alloc", new_descriptor}}}) &&
                                                define({"MTLResidencySet",
                                                        typeid(ResidencySet),
                                                        {{"addAllocation:", &ResidencySet::add},
                                                         {"removeAllocation:", &ResidencySet::remove},
                                                         {"commit", &ResidencySet::commit},
                                                         {"requestResidency", &ResidencySet::request},
                                                         {"endResidency", &ResidencySet::end}}});

}  // namespace

ResidencySet::ResidencySet() { statistics().residency_sets.insert(this); }

ResidencySet::~ResidencySet() {
  require(!requested, "a residency set is released before endResidency");
  statistics().residency_sets.erase(this);
}

void ResidencySet::add(Buffer* buffer) {
  require(staged.insert(hold(buffer)).second, "a buffer is added to a residency set twice");
}

void ResidencySet::remove(Buffer* buffer) {
  require(staged.erase(hold(buffer)) == 1, "a buffer is removed from a residency set that lacks it");
}

void ResidencySet::commit() {
  committed = staged;
  ++statistics().residency_commits;
}

void ResidencySet::end() {
  require(std::exchange(requested, false), "endResidency follows no requestResidency");
}

UInteger ResidencySet::wired_bytes() const {
  UInteger bytes = 0;
  for (const auto& buffer : committed) bytes += buffer->bytes.size();
  return requested && queues > 0 ? bytes : 0;
}

}  // namespace temper::emulator::objc
