#include "options/job_yaml.h"

#include <yaml-cpp/eventhandler.h>

#include <algorithm>
#include <charconv>
#include <optional>
#include <sstream>

#include "base/error.h"

namespace temper {
namespace {

// YAML::Load passes over all documents but the first, and YAML::LoadAll never ends on a stray comma.
class SecondDocumentFinder final : public YAML::EventHandler {
 public:
  static std::optional<YAML::Mark> find(const std::string& text) {
    std::istringstream stream(text);
    YAML::Parser parser(stream);
    SecondDocumentFinder finder;
    parser.HandleNextDocument(finder);
    return parser.HandleNextDocument(finder) ? std::optional(finder.start_) : std::nullopt;
  }

  void OnDocumentStart(const YAML::Mark& mark) override { start_ = mark; }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark&, YAML::anchor_t) override {}
  void OnAlias(const YAML::Mark&, YAML::anchor_t) override {}
  void OnScalar(const YAML::Mark&, const std::string&, YAML::anchor_t, const std::string&) override {}
  void OnSequenceStart(const YAML::Mark&, const std::string&, YAML::anchor_t,
                       YAML::EmitterStyle::value) override {}
  void OnSequenceEnd() override {}
  void OnMapStart(const YAML::Mark&, const std::string&, YAML::anchor_t, YAML::EmitterStyle::value) override {
  }
  void OnMapEnd() override {}

 private:
  YAML::Mark start_;
};

// JSON is YAML, but for its way to write an emoji: "\ud83d\ude00" is "\U0001f600" here.
std::string join_surrogates(std::string text) {
  const auto unit_at = [&](size_t at) {
    uint32_t unit = 0;
    if (at + 6 <= text.size() && text.compare(at, 2, "\\u") == 0)
      std::from_chars(&text[at + 2], &text[at + 6], unit, 16);
    return unit;
  };
  for (size_t at = 0; (at = text.find('\\', at)) != std::string::npos; at += 2) {
    const uint32_t high = unit_at(at) - 0xD800, low = unit_at(at + 6) - 0xDC00;
    if (high < 0x400 && low < 0x400)
      text.replace(at, 12, fmt::format("\\U{:08x}", 0x10000 + (high << 10) + low));
  }
  return text;
}

}  // namespace

std::string printable(std::string text) {
  std::replace_if(text.begin(), text.end(), [](unsigned char c) { return c < ' '; }, ' ');
  return text.substr(0, 200);
}

std::string place_of(const std::string& source, const YAML::Mark& mark) {
  return fmt::format("{}:{}", source, std::max(mark.line, 0) + 1);
}

void refuse_job(const std::string& place, const std::string& problem) {
  throw UsageError(fmt::format("{}: {}", place, printable(problem)));
}

YAML::Node load_job(const std::string& text, const std::string& source) {
  try {
    std::string yaml = join_surrogates(text);
    // yaml-cpp does not take CR alone for a line's end.
    if (yaml.find('\n') == std::string::npos) std::replace(yaml.begin(), yaml.end(), '\r', '\n');
    const YAML::Node job = YAML::Load(yaml);
    if (const auto second = SecondDocumentFinder::find(yaml))
      refuse_job(place_of(source, *second), "wanted one job, but a second YAML document starts here");
    return job;
  } catch (const YAML::Exception& error) {
    refuse_job(place_of(source, error.mark), "not valid YAML: " + error.msg);
  }
}

}  // namespace temper
