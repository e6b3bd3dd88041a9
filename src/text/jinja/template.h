#pragma once

#include <cstddef>
#include <ctime>
#include <memory>
#include <optional>
#include <span>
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

// The renders of several prefixes of one list.
struct RenderedPrefixes {
  struct Prefix {
    size_t shared;  // its text is this many bytes of `start`, then `rest`
    Rendered rest;
  };
  std::string start;
  std::vector<std::optional<Prefix>> prefixes;
};

struct Program;

// A parsed template: cheap to copy, and safe to render from several threads at once.
// Every failure is an Error of one line, "NAME:LINE: ...".
class Template {
 public:
  Template(std::string_view source, std::string name);

  // `variables` and `data` are objects of top-level variables, and `data` wins where both have a name.
  // Strings in `data`, the keys of its nested objects included, are users' text and are followed into
  // `data_ranges`.
  Rendered render(const Json& variables, const Json& data) const;

  // What `render` gives with the list `data[list]` cut to each of `lengths`, which ascend, in the time of
  // about two renders. A prefix is left empty if the template fails on it, or looks ahead in the list or at
  // all of it before it has written the items: that prefix needs a render of its own.
  RenderedPrefixes render_prefixes(const Json& variables, const Json& data, std::string_view list,
                                   std::span<const size_t> lengths) const;

  // Whether a top-level variable of this name can reach the template.
  bool reads(std::string_view variable) const;

 private:
  std::shared_ptr<const Program> program_;
};

// The time that strftime_now writes: $SOURCE_DATE_EPOCH, or else the clock at the first call. The time is
// frozen because masks come from comparing renderings, and a dataset must not change at midnight.
std::time_t template_time();

}  // namespace temper::jinja
