#include "base/error_json.h"

#include <algorithm>
#include <atomic>

#include "base/json.h"

namespace temper {
namespace {

using CodeName = std::pair<ErrorCode, std::string_view>;

constexpr CodeName kCodeNames[] = {
    {ErrorCode::kFailed, "failed"},      {ErrorCode::kUsage, "usage"},
    {ErrorCode::kNotFound, "not_found"}, {ErrorCode::kOutOfMemory, "out_of_memory"},
    {ErrorCode::kTooLong, "too_long"},   {ErrorCode::kNotFinite, "not_finite"},
    {ErrorCode::kNetwork, "network"},    {ErrorCode::kInternal, "internal"},
};

std::atomic<bool> failure_is_json = false;

std::optional<std::string> text_of_error(const Json& message, const char* key) {
  const auto error = message.find("error");
  if (error == message.end() || !error->contains(key) || !error->at(key).is_string()) return std::nullopt;
  return error->at(key).get<std::string>();
}

}  // namespace

const char* code_name(ErrorCode code) {
  const CodeName* found = std::ranges::find(kCodeNames, code, &CodeName::first);
  TEMPER_ASSERT(found != std::end(kCodeNames));
  return found->second.data();
}

Json error_json(const Error& error) {
  return {{"error", {{"code", code_name(error.code())}, {"message", error.what()}}}};
}

std::optional<Error> error_in(const Json& message) {
  const std::optional<std::string> text = text_of_error(message, "message");
  if (!text) return std::nullopt;
  const std::string name = text_of_error(message, "code").value_or("");
  const CodeName* found = std::ranges::find(kCodeNames, name, &CodeName::second);
  return Error(found != std::end(kCodeNames) ? found->first : ErrorCode::kFailed, *text);
}

void report_failure_as_json() { failure_is_json = true; }

std::string failure_output(const Error& error) {
  return failure_is_json ? to_text(error_json(error)) + "\n" : "";
}

}  // namespace temper
