#include "base/json.h"
#include "fuzzer.h"
#include "text/jinja/template.h"

void temper::fuzz(std::string_view input) {
  static const Json data = read_json_object(Path(TEMPER_FIXTURES) / "jinja" / "cases.json").at("data");
  const jinja::Rendered rendered = jinja::Template(input, "input").render(Json::object(), data);
  size_t end = 0;
  for (const jinja::Range range : rendered.data_ranges) {
    TEMPER_ASSERT(end <= range.begin && range.begin < range.end && range.end <= rendered.text.size());
    end = range.end;
  }
}
