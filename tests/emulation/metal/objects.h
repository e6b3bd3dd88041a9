#pragma once

#include <set>
#include <string>
#include <vector>

#include "emulation/core/memory.h"
#include "emulation/core/module.h"
#include "emulation/metal/runtime.h"
#include "emulation/metal/signature.h"

// The stand-in Metal and Foundation. docs/emulation.md lists the variables that choose what they pretend to
// be.
namespace temper::emulator::objc {

using UInteger = uint64_t;

constexpr UInteger kMaxGroupMemory = 32768;

UInteger number_from(const char* variable, UInteger otherwise);
UInteger macos_version();
bool is_macos_from(UInteger major, UInteger minor);

struct String : Object {
  explicit String(std::string from) : text(std::move(from)) {}
  const char* utf8() { return text.c_str(); }

  std::string text;
};

struct Array : Object {
  UInteger count() { return items.size(); }
  Object* at(UInteger index);

  std::vector<std::shared_ptr<Object>> items;
};

struct NSError : Object {
  NSError(UInteger code, std::string text) : number(code), text(std::move(text)) {}
  UInteger code() { return number; }
  String* description() { return autoreleased(new String(text)); }

  UInteger number;
  std::string text;
};

struct Buffer : Object {
  Buffer(UInteger length, std::shared_ptr<UInteger> allocated);
  ~Buffer() override { *allocated -= bytes.size(); }
  void* contents() { return bytes.data(); }

  GuardedBytes bytes;
  std::shared_ptr<UInteger> allocated;  // the device's total
};

struct ResidencyDescriptor : Object {
  ResidencyDescriptor* init() { return this; }
};

// Additions and removals take effect at the next commit. Until then the set keeps what was removed alive.
struct ResidencySet : Object {
  ResidencySet();
  ~ResidencySet() override;

  void add(Buffer* buffer);
  void remove(Buffer* buffer);
  void commit();
  void request() { requested = true; }
  void end();
  UInteger wired_bytes() const;

  std::set<std::shared_ptr<Buffer>> staged, committed;
  bool requested = false;
  int queues = 0;  // that it is attached to
};

struct ShaderOptions : Object {
  UInteger language_version = 0;
  bool fast_math = true;
  bool fast_functions = true;
};

// One kernel, which a library, its function and its pipeline share.
struct Program {
  explicit Program(const std::string& image);

  Module module;
  const Signature& signature;
};

struct Function : Object {
  std::shared_ptr<Program> program;
};

struct Pipeline : Object {
  UInteger max_threads();
  UInteger group_memory() { return (program->signature.group_bytes + 15) / 16 * 16; }

  std::shared_ptr<Program> program;
};

Object* new_library(const String& source, const ShaderOptions& options, bool simdgroup_matrices,
                    NSError** error);
Object* new_command_queue();

// For tests, which may also reset it.
struct Statistics {
  int command_buffers = 0;  // that have run
  int unread_statuses = 0;  // of those
  int most_dispatches = 0;  // in one of those
  UInteger most_groups = 0;
  size_t most_unfinished = 0;
  int sleep_assertions = 0;  // held now
  int residency_commits = 0;
  std::set<const ResidencySet*> residency_sets;  // alive now
};

Statistics& statistics();

}  // namespace temper::emulator::objc
