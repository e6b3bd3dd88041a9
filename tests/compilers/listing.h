#pragma once

#include <functional>
#include <regex>
#include <string>
#include <vector>

// A compiled kernel as text, and what can be counted in it: AMD's assembly or disassembly, or LLVM's IR.
namespace temper {

// The instructions of a loop that lies in no other, with those of its branches and inner loops counted once.
struct Loop {
  std::vector<std::string> instructions;

  int count(const std::regex& pattern) const;
};

struct Listing {
  std::string text;

  // The value that follows ".key:" in an AMD kernel's metadata, or -1.
  int64_t field(const std::string& key) const;
  std::vector<Loop> loops() const;
};

// What a loop of IR costs a GPU whose lanes are scalar. Arithmetic on a vector counts once for each element,
// and a load or a store once. What only names a value, a part of it or a constant offset counts nothing.
int issued_instructions(const Loop& loop);

}  // namespace temper
