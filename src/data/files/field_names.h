#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// The names that datasets give to the parts of a row, and --columns, which gives others.
namespace temper {

using ColumnMap = std::map<std::string, std::string, std::less<>>;  // the key of each field

struct ColumnsOption {
  ColumnMap fields;
  std::string good;  // which rows are trained: see RowMarks
};

// A mistake is a UsageError.
ColumnsOption parse_columns(std::string_view text);

// "--columns FIELD=KEY,...", as it would be typed in a shell.
std::string columns_flag(const ColumnMap& columns);

// In lower case and without spaces at its ends, with "_" between words: "System Prompt" and "systemPrompt"
// are "system_prompt". The lists below are in this form.
std::string plain_name(std::string_view key);
bool has_plain_name(std::string_view key, std::string_view name);  // quick to refuse a long text

using NameList = std::span<const std::string_view>;
bool is_one_of(std::string_view name, NameList names);

// Each list starts with the names to prefer.
inline constexpr std::string_view kPromptNames[] = {
    "prompt",       "instruction", "question",   "query",      "request", "problem",
    "user_message", "user_prompt", "user_input", "input_text", "inputs",  "input"};
inline constexpr std::string_view kAnswerNames[] = {"completion",
                                                    "output",
                                                    "answer",
                                                    "response",
                                                    "reply",
                                                    "solution",
                                                    "assistant",
                                                    "assistant_message",
                                                    "assistant_response",
                                                    "output_text",
                                                    "outputs",
                                                    "target_text",
                                                    "targets"};
inline constexpr std::string_view kInputNames[] = {"input", "context"};
inline constexpr std::string_view kSystemNames[] = {"system", "system_prompt", "system_message",
                                                    "system_instruction"};
inline constexpr std::string_view kChatNames[] = {"messages", "conversations", "conversation", "chat",
                                                  "dialog",   "dialogue",      "text"};
// Text that an answer may depend on, and that has no obvious place.
inline constexpr std::string_view kMaterialNames[] = {"contexts", "passage",     "document", "article",
                                                      "choices",  "options",     "history",  "chat_history",
                                                      "passages", "instructions"};
inline constexpr std::string_view kReasoningNames[] = {
    "reasoning", "reasoning_content", "thinking", "thought",    "thoughts",
    "rationale", "chain_of_thought",  "cot",      "complex_cot"};

// Of plain `names`, those that could be the prompt, and those that could be its answer.
struct PairNames {
  std::vector<std::string_view> prompts, answers;
  bool complete() const { return !prompts.empty() && !answers.empty(); }
};
PairNames pair_names(const std::vector<std::string>& names);

// How many of a row's or a header's keys say what it holds: 2 for a prompt and its answer, 1 for a text or a
// chat, and otherwise 0. With `columns`, the number of them, if all are there.
int count_known_names(const std::vector<std::string>& keys, const ColumnMap& columns);

// Whether the value of `key` may be trained.
bool is_field_name(std::string_view key, const ColumnMap& columns);

}  // namespace temper
