#include "text/chat/chat_markers.h"

#include <algorithm>

#include "base/strings.h"
#include "base/utf8.h"

namespace temper {
namespace {

class MarkerFinder {
 public:
  MarkerFinder(const ChatRenderer& renderer, const TextConfig& config, const Tokenizer& tokenizer)
      : renderer_(renderer), config_(config), tokenizer_(tokenizer) {
    markers_.stops = config.stops;
    if (config.eos && tokenizer.is_added(*config.eos))
      markers_.text_closure = markers_.call_closure = tokenizer.added_tokens().at(*config.eos).content;
  }

  ChatMarkers find() {
    const Rendering history =
        sample({question_, answer_, sample_chat::message("user", "Again.")}, ChatEnding::kPrompt);
    const Rendering finished = sample({question_, answer_}, ChatEnding::kFinished);
    find_text_end(finished.tail(), history.markup_after(sample_chat::kAnswer));
    if (renderer_.tool_support().calls) find_call_end(finished.tail());
    find_openers();
    const Rendering prompt = sample({question_}, ChatEnding::kPrompt);
    const std::string_view header = prompt.markup_after(sample_chat::kQuestion);
    markers_.joint =
        utf8::trim(header.substr(0, shared_markup(header, history.markup_after(sample_chat::kQuestion))));
    return std::move(markers_);
  }

 private:
  Rendering sample(Json::array_t messages, ChatEnding ending, const Json& tools = nullptr) const {
    return renderer_.sample(std::move(messages), ending, tools).value_or(Rendering());
  }

  std::optional<Token> stop_in(std::string_view text) const {
    return first_stop(text, markers_.stops, tokenizer_);
  }

  bool has_token(std::string_view text, int32_t id) const {
    return first_stop(text, {id}, tokenizer_).has_value();
  }

  // The text that the template writes after an answer, `last` as the last message and `earlier` once another
  // follows, may reach a stop token only in the second: GLM stops at the next message's header.
  std::optional<std::string> closure_from(std::string_view last, std::string_view earlier) const {
    last.remove_suffix(utf8::trailing_space(last));
    const std::optional<Token> stop = stop_in(earlier);
    if (!stop || stop->range.begin < last.size() || !earlier.starts_with(last)) return std::nullopt;
    return std::string(earlier.substr(last.size(), stop->range.end - last.size()));
  }

  void find_text_end(std::string_view last, std::string_view earlier) {
    // Cohere closes the text and then the turn. Phi adds its EOS only to the last turn, after the closing
    // token.
    if (const std::optional<Token> stop = stop_in(last); stop && has_token(earlier, stop->id)) return;

    Json reasoned = answer_;
    for (const std::string& key : renderer_.reasoning_keys()) reasoned[key] = sample_chat::kReasoning;
    const std::string within(
        sample({question_, reasoned}, ChatEnding::kFinished).markup_after(sample_chat::kReasoning));
    for (const Token& token : tokenizer_.encode(last)) {
      // Some tokenizers do not mark their closing token as special.
      const bool follows_text = utf8::trim(last.substr(0, token.range.begin)).empty();
      const bool blank = utf8::trim(last.substr(token.range.begin, token.range.size())).empty();
      const bool is_marker =
          tokenizer_.is_special(token.id) || (follows_text && tokenizer_.is_added(token.id));
      if (!blank && is_marker && !has_token(within, token.id)) {
        markers_.stops.insert(token.id);
        return;
      }
    }
    if (const auto closure = closure_from(last, earlier)) markers_.text_closure = *closure;
  }

  void find_call_end(std::string_view last) {
    using namespace sample_chat;
    const Rendering one = sample({question_, calling(1)}, ChatEnding::kFinished, tools());
    if (stop_in(one.tail())) return;
    const Rendering answered = sample({question_, calling(1), result()}, ChatEnding::kPrompt, tools());
    if (answered.text.starts_with(std::string_view(one.text).substr(0, one.data_end()))) {
      if (const auto closure = closure_from(one.tail(), answered.markup_at(one.data_end()))) {
        markers_.call_closure = *closure;
        return;
      }
    }
    const std::vector<Token> special = tokenizer_.find_special(one.tail());
    if (special.empty()) return;
    // Cohere closes a call's turn as it does a text's.
    for (const Token& token : special) {
      if (has_token(last, token.id)) {
        markers_.stops.insert(token.id);
        return;
      }
    }
    // A token that ends each call cannot end the turn.
    const auto count_in = [&](const Rendering& rendering) {
      const std::vector<int32_t> ids = ids_of(tokenizer_.find_special(rendering.text));
      return std::ranges::count(ids, special.back().id);
    };
    if (count_in(sample({question_, calling(2)}, ChatEnding::kFinished, tools())) <= count_in(one))
      markers_.stops.insert(special.back().id);
  }

  void find_openers() {
    const auto named = config_.named_tokens.find("bos_token");
    const std::string bos = named == config_.named_tokens.end() ? "" : named->second;
    if (!bos.empty()) markers_.openers.push_back(bos);
    const Json system = sample_chat::message("system", "Be brief.");
    for (const Json& messages : {Json::array({question_}), Json::array({system, question_})}) {
      const Rendering rendering =
          renderer_.try_render(messages, nullptr, ChatEnding::kPrompt).value_or(Rendering());
      std::string_view start = utf8::trim(rendering.markup_at(0));
      if (start.starts_with(bos)) start = utf8::trim(start.substr(bos.size()));
      const std::vector<std::string_view> tags = tags_in(start);
      start = !tags.empty() && start.starts_with(tags[0]) ? tags[0] : start.substr(0, start.find('\n'));
      if (!start.empty()) markers_.openers.emplace_back(start);
    }
  }

  const ChatRenderer& renderer_;
  const TextConfig& config_;
  const Tokenizer& tokenizer_;
  const Json question_ = sample_chat::message("user", sample_chat::kQuestion);
  const Json answer_ = sample_chat::message("assistant", sample_chat::kAnswer);
  ChatMarkers markers_;
};

}  // namespace

bool ChatMarkers::is_rendered_chat(std::string_view text) const {
  text = utf8::trim(text);
  return !joint.empty() &&
         std::ranges::any_of(openers, [&](const std::string& opener) { return text.starts_with(opener); }) &&
         contains(text, joint);
}

ChatMarkers find_chat_markers(const ChatRenderer& renderer, const TextConfig& config,
                              const Tokenizer& tokenizer) {
  return MarkerFinder(renderer, config, tokenizer).find();
}

std::optional<Token> first_stop(std::string_view text, const std::set<int32_t>& stops,
                                const Tokenizer& tokenizer) {
  for (const Token& token : tokenizer.encode(text)) {
    if (stops.contains(token.id)) return token;
  }
  return std::nullopt;
}

}  // namespace temper
