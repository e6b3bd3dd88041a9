#include "base/error.h"

#include <new>

namespace temper {

Error as_error(const std::exception& exception) {
  if (const auto* error = dynamic_cast<const Error*>(&exception)) return *error;
  if (dynamic_cast<const std::bad_alloc*>(&exception)) return {ErrorCode::kOutOfMemory, "out of memory"};
  if (dynamic_cast<const std::runtime_error*>(&exception)) return Error(exception.what());
  return {ErrorCode::kInternal,
          fmt::format("{} (this is a bug in Temper; please report it)", exception.what())};
}

void throw_error(ErrorCode code, const std::string& message) { throw Error(code, message); }

void throw_from(std::string_view source, const Error& error) {
  fail(error.code(), "{}: {}", source, error.what());
}

void assertion_failed(const char* condition, const char* file, int line) {
  throw std::logic_error(fmt::format("{}:{}: {} does not hold", file, line, condition));
}

}  // namespace temper
