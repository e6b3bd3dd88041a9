#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "options/image_options.h"
#include "options/job_yaml.h"

// Reads the mappings of an ai-toolkit job so that no key goes unaccounted for.
namespace temper::toolkit {

struct JobState {
  std::string source;
  std::set<std::string> flags;  // given on the command line
  std::string name;             // stands for "[name]"
  std::vector<std::string> not_honoured;
  std::vector<std::string> notes;
};

// The keys of one mapping that set no option, with spaces between them.
struct OtherKeys {
  // Whatever their value, they are listed as not honoured.
  std::string_view harmless;
  // Honoured at one value and refused at others: "key=value", or "key" for null, false, 0 or empty.
  std::string_view fixed;
};

class Value {
 public:
  Value(JobState& job, const YAML::Node& node, std::string path, std::string place)
      : job_(&job), node_(node), path_(std::move(path)), place_(std::move(place)) {}

  std::string text() const;  // with "${VARIABLE}" and "[name]" filled in
  double real(double low, double high) const;
  int64_t whole(double low, double high) const;
  bool flag() const;
  std::vector<Value> items() const;  // of a list; anything else is its own one item
  bool is_off() const;
  bool equals(const std::string& wanted) const;

  // Another value that is blamed on this one's key and line.
  Value part(const std::string& text) const { return {*job_, YAML::Node(text), path_, place_}; }

  void note(const std::string& remark) const;
  void list_as_not_honoured() const;
  [[noreturn]] void refuse(const std::string& problem) const;
  // For a value that ai-toolkit takes, and that would train something else than Temper can.
  [[noreturn]] void refuse_unsupported(const std::string& supported) const;

 private:
  friend class Section;

  std::optional<double> number() const;

  JobState* job_;
  const YAML::Node node_;  // assigning to a Node would change the document
  std::string path_;       // "train.lr"
  std::string place_;
};

class Section {
 public:
  explicit Section(const Value& mapping);

  // A null is as good as no key. So is a key for which the command line gave `flag`.
  std::optional<Value> get(const std::string& key, const char* flag = "");
  Value require(const std::string& key);
  Section section(const std::string& key);  // empty if absent

  std::string text(const std::string& key, const std::string& absent = "");
  double real(const std::string& key, double absent, double low, double high);
  int64_t whole(const std::string& key, int64_t absent, double low, double high);
  bool flag(const std::string& key, bool absent = false);

  // Deals with every key that was not asked for.
  void finish(const OtherKeys& others);

  // Its keys are named as if it were the whole file.
  static Section as_top(const Value& mapping);

 private:
  Value self_;
  std::map<std::string, Value> entries_;
  std::vector<std::string> order_;
  std::set<std::string> asked_;
};

// A job's `sample`.
void read_samples(Section sample, const ImageFamily* family, ImageTrainOptions& options);

}  // namespace temper::toolkit
