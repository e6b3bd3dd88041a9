#pragma once

#include <string>

namespace temper::emulator {

// Turns each `asm` statement into calls on the models in ptx.h, keeping line numbers. An instruction that has
// no model becomes a call that does not compile. Throws an Error for a statement that it cannot read.
std::string rewrite_inline_ptx(const std::string& source);

}  // namespace temper::emulator
