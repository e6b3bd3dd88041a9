#include "server/request.h"

#include "server/http/server.h"

namespace temper::server {
namespace {

const char* code_of(FieldError::Problem problem) {
  using enum FieldError::Problem;
  if (problem == kMissing) return "missing_required_parameter";
  if (problem == kUnknownKey) return "unknown_parameter";
  if (problem == kUnsupportedKey) return "unsupported_parameter";
  return problem == kUnsupportedValue ? "unsupported_value" : "invalid_value";
}

}  // namespace

ApiRequest read_request(std::string_view body, const std::function<ApiRequest(const JsonFields&)>& read) try {
  const Json object = parse_json(body, "the request's body");
  if (!object.is_object()) fail("the request's body must be a JSON object, got {}", object.type_name());
  const JsonFields fields(object, "");
  ApiRequest request = read(fields);
  fields.refuse_unknown_keys();
  return request;
} catch (const FieldError& error) {
  throw HttpError(400, error.what(), code_of(error.problem), error.path);
} catch (const Error& error) {
  throw HttpError(400, error.what(), "invalid_json");
}

}  // namespace temper::server
