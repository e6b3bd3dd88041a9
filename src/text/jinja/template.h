#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"

// Jinja as Transformers runs it for chat templates. docs/templates.md lists what is supported.
namespace temper::jinja {

struct Range {  // bytes [begin, end)
  size_t begin, end;
  bool operator==(const Range&) const = default;
};

struct Rendered {
  std::string text;
  // The parts of `text` that came from strings in `data`: sorted, merged and never empty.
  std::vector<Range> data_ranges;
};

struct Program;

// A parsed template: cheap to copy, and safe to render from several threads at once.
// Every failure is an Error of one line, "NAME:LINE: ...".
class Template {
 public:
  Template(std::string_view source, std::string name);

  // Both are objects of top-level variables, and `data` wins where both have a name. Strings in `data`, the
  // keys of its nested objects included, are users' text and are followed into `data_ranges`.
  Rendered render(const Json& variables, const Json& data) const;

  // Whether a top-level variable of this name can reach the template.
  bool reads(std::string_view variable) const;

 private:
  std::shared_ptr<const Program> program_;
};

}  // namespace temper::jinja
