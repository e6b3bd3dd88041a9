#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/json_fwd.h"

// Each option is declared once, by the `declare` method of the struct that holds its field:
//
//   const auto add = table.section({"Optimiser"});
//   add("weight-decay", weight_decay, "AdamW's weight decay", {.range = {0, 1e3}});
//
// The command line, job files, run.json, the resume and rank comparisons, the page's form and `temper
// options` all read that table, and scripts/write_options.py writes Python's types and the docs' tables from
// it.
namespace temper {

constexpr double kMaxCount = 1e9;
constexpr double kMaxTokens = 1 << 24;
constexpr double kMaxSeed = 0x1p53;  // a JSON number holds it exactly

enum class ModelKind { kText, kImage };
const char* name_of(ModelKind kind);  // "text" or "image"

enum class OptionType {
  kSwitch,
  kInteger,
  kNumber,
  kText,
  kTexts,     // the option may be repeated
  kNames,     // "a,b"
  kIntegers,  // "512,768"
  kMapping,   // "a=x,b=y"
  kSize,      // "1024x768", or "1024" for a square
  kBytes,     // "8GiB"
};

// Whether a value names a file or a folder. A job file's paths are relative to it, and the page's must be in
// its workspace.
enum class PathRole { kNone, kPath, kPathOrId, kPathOrNumber };

// What a training run's run.json does with an option.
enum class Recorded {
  kNo,         // the option does not change the result
  kNoted,      // it is recorded, but a fingerprint of what it reads decides whether a run may be resumed
  kCompared,   // a resumed run, and every rank, must have the same value
  kInherited,  // compared; and where it is not given, a resumed run takes the recorded value
};

enum class Shown {
  kFirst,    // among the first fields of the page's form
  kMore,     // under "More options"
  kOffPage,  // the page neither shows nor accepts it
  kNowhere,  // internal: not even in --help
};

// The variable that an option sets, with its type erased.
struct OptionField {
  template <class T>  // option.cpp lists the types
    requires(!std::is_same_v<T, OptionField>)
  OptionField(T& variable);
  OptionField(OptionType type, std::function<void(const Json&)> set, std::function<Json()> get);

  // Text that needs code to be stored.
  static OptionField text(const std::function<void(const std::string&)>& set,
                          const std::function<std::string()>& get);
  static OptionField negation(bool& variable);  // a switch that clears it, as --no-shuffle
  static OptionField size(int64_t& width, int64_t& height);
  OptionField as(OptionType other) &&;  // with another spelling of its value, such as kBytes for a number
  // A choice of words, each of which stands for a value.
  template <class T>
  static OptionField words(T& variable, const std::vector<std::pair<std::string, T>>& meanings);

  OptionType type;
  std::function<void(const Json&)> set;  // with a value that Option::parse has checked
  std::function<Json()> get;             // null where the variable is an empty optional or word
  std::vector<std::string> words_taken;
  bool is_negation = false;
};

// All that may be said of an option beside its name, field and help. Most need one or two of these.
struct OptionTraits {
  char letter = 0;          // 'o' for -o
  std::string placeholder;  // for the value in --help, where the type's own says too little
  std::pair<double, double> range{0, kMaxCount};
  std::vector<std::string> choices;
  PathRole path = PathRole::kNone;
  bool positional = false, required = false, may_be_empty = false;
  std::function<bool(const std::string&)> accepts;  // a further check of the text,
  std::string wanted;                               // and what its error asks for

  // The default is the field's initial value, or these values by kind of model, or what `usual` says in words
  // where code works it out.
  std::string for_text, for_images, usual;
  std::string variable;  // of the environment, which stands in where the option is not given

  std::vector<std::string> excludes;  // other options' names
  std::vector<std::string> aliases;   // other trainers' names for it, which errors lead here

  // The section's, unless they are stated.
  std::optional<ModelKind> only_for;
  std::optional<Recorded> recorded;
  std::optional<Shown> shown;

  std::string key;     // a JSON pointer into run.json; by default "/options/NAME", with _ for -
  std::string before;  // the value in records from before the option existed, if that is not its default
  std::string label;   // on the page; by default the name
};

struct Option : OptionTraits {
  std::string name;  // the long flag, without its dashes
  std::string heading, help;
  OptionField field;
  std::string needs;               // see declare_needing()
  std::vector<std::string> given;  // the arguments that set it, if any did

  std::string flag() const;  // "--lr", or "MODEL"
  bool applies_to(ModelKind kind) const { return only_for.value_or(kind) == kind; }
  const std::string& declared_default(ModelKind kind) const {
    return kind == ModelKind::kText ? for_text : for_images;
  }
  bool is_on_page() const { return shown == Shown::kFirst || shown == Shown::kMore; }
  bool has_value() const;  // other than null or empty

  // The value of one argument, or of any number if the option may be repeated. A switch takes "true" or
  // "false". A bad one is a UsageError "wanted...", which leaves naming the option to the caller.
  Json parse(const std::vector<std::string>& arguments) const;
  void set(const std::vector<std::string>& arguments);
  // The arguments that give the field this value.
  std::vector<std::string> arguments_for(const Json& value) const;
};

// Options that are bound to one struct's fields, in the order of their declarations.
class OptionTable {
 public:
  // Options under one heading. By default a training option changes the result, so that one which is declared
  // without thought cannot change unnoticed in a resumed run.
  struct Section {
    const char* heading;
    std::optional<ModelKind> only_for;
    Recorded recorded = Recorded::kCompared;
    Shown shown = Shown::kMore;
    OptionTable* table = nullptr;

    void operator()(const std::string& name, OptionField field, std::string help,
                    OptionTraits traits = {}) const;
  };

  OptionTable() = default;
  template <class Options>
    requires requires(Options& options, OptionTable& table) { options.declare(table); }
  explicit OptionTable(Options& options) {
    options.declare(*this);
  }

  Section section(Section section);
  // The options that `declare` adds may be given only where the option `needed` has a value.
  void declare_needing(const std::string& needed, const std::function<void()>& declare);

  const Option* find(std::string_view name) const;
  Option& at(std::string_view name);
  auto begin() { return options_.begin(); }
  auto end() { return options_.end(); }
  auto begin() const { return options_.begin(); }
  auto end() const { return options_.end(); }

  // Those that cannot be given together with `option`.
  std::vector<const Option*> rivals_of(const Option& option) const;
  bool is_decided(const Option& option) const;  // whether it or a rival has a value
  // Sets each option that `other` was given, by the same name, from the same arguments.
  void take_given(const OptionTable& other);
  // Once all arguments are in: reads the environment, and checks `needs`.
  void finish();

 private:
  std::vector<Option> options_;
};

// Empty unless the whole text is a number. An empty text is 0.
std::optional<double> as_number(const std::string& text);

template <class T>
OptionField OptionField::words(T& variable, const std::vector<std::pair<std::string, T>>& meanings) {
  OptionField field = text(
      [&variable, meanings](const std::string& given) {
        for (const auto& [word, value] : meanings) {
          if (word == given) variable = value;
        }
      },
      [&variable, meanings] {
        for (const auto& [word, value] : meanings) {
          if (value == variable) return word;
        }
        return std::string();
      });
  for (const auto& [word, value] : meanings) field.words_taken.push_back(word);
  return field;
}

}  // namespace temper
