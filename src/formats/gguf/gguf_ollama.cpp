#include "formats/gguf/gguf.h"

#include <algorithm>

namespace temper {
namespace {

// Gemma has no system turn: that message starts the first of the user's.
constexpr const char* kGemma3Template =
    "{{ bos_token }}{% set has_system = messages[0].role == 'system' %}"
    "{% for message in (messages[1:] if has_system else messages) %}"
    "{% if message.role != ('user' if loop.index0 % 2 == 0 else 'assistant') %}"
    "{{ raise_exception('Gemma takes turns of the user and the assistant, alternately') }}{% endif %}"
    "{{ '<start_of_turn>' + ('user' if message.role == 'user' else 'model') + '\\n' }}"
    "{% if loop.first and has_system %}{{ messages[0].content + '\\n\\n' }}{% endif %}"
    "{{ message.content | trim }}{{ '<end_of_turn>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}";

bool has_architecture(const GgufMetadata& metadata, const std::string& name) {
  const auto found = metadata.values.find("general.architecture");
  return found != metadata.values.end() && found->second == GgufValue(name);
}

// Drops the vision tower's keys and tensors. Returns whether the file had any.
bool remove_vision(GgufFile& file) {
  const size_t keys = std::erase_if(file.metadata.values, [](const auto& entry) {
    return entry.first.starts_with("gemma3.vision.") || entry.first.starts_with("gemma3.mm.");
  });
  const size_t tensors = std::erase_if(file.tensors, [](const auto& entry) {
    return entry.first.starts_with("v.") || entry.first.starts_with("mm.");
  });
  return keys + tensors > 0;
}

// Gives Ollama's RoPE keys llama.cpp's names, where those are free. Returns whether the file had any.
bool rename_gemma3_keys(GgufMetadata& metadata) {
  bool found = false;
  for (const auto& [from, to] : {std::pair<std::string, std::string>{"global.freq_base", "freq_base"},
                                 {"local.freq_base", "freq_base_swa"},
                                 {"scaling.beta_fast", "scaling.yarn_beta_fast"},
                                 {"scaling.beta_slow", "scaling.yarn_beta_slow"},
                                 {"scaling.extrapolation_factor", "scaling.yarn_ext_factor"}}) {
    auto entry = metadata.values.extract("gemma3.rope." + from);
    if (!entry) continue;
    metadata.values.emplace("gemma3.rope." + to, std::move(entry.mapped()));
    found = true;
  }
  return found;
}

// Drops the tokens that have no embedding, such as the image token.
void cut_tokens(GgufFile& file) {
  const auto embedding = file.tensors.find("token_embd.weight");
  if (embedding == file.tensors.end() || embedding->second.shape.size() != 2) return;
  const auto cut = [&]<class T>(const char* key, const T& /*item*/) {
    const auto entry = file.metadata.values.find(key);
    auto* list = entry == file.metadata.values.end() ? nullptr : std::get_if<std::vector<T>>(&entry->second);
    if (list != nullptr) list->resize(std::min<size_t>(list->size(), embedding->second.shape[0]));
  };
  cut("tokenizer.ggml.tokens", std::string());
  cut("tokenizer.ggml.scores", float{});
  cut("tokenizer.ggml.token_type", int32_t{});
}

// Gemma 3's sizes are told apart by their number of layers: 26 in 1B, and 34, 48 and 62 in 4B, 12B and 27B.
void mend_gemma3_sizes(GgufMetadata& metadata) {
  const int64_t layers = metadata.whole_number("gemma3.block_count").value_or(0);
  const int64_t context = metadata.whole_number("gemma3.context_length").value_or(0);
  const bool windowed = metadata.whole_number("gemma3.attention.sliding_window").value_or(0) < context;
  if (windowed && layers == 26)
    metadata.values.erase("gemma3.final_logit_softcapping");  // the model has none
  if (context >= 131072 || (windowed && (layers == 34 || layers == 48 || layers == 62))) {
    metadata.values.emplace("gemma3.rope.scaling.type", std::string("linear"));
    metadata.values.emplace("gemma3.rope.scaling.factor", 8.0F);
  }
}

void mend_gemma3(GgufFile& file) {
  auto& values = file.metadata.values;
  const bool had_vision = remove_vision(file);
  const bool had_own_names = rename_gemma3_keys(file.metadata);
  const bool lacked_epsilon = values.emplace("gemma3.attention.layer_norm_rms_epsilon", 1e-6F).second;
  if (!had_vision && !had_own_names && !lacked_epsilon &&
      !values.contains("tokenizer.ggml.add_padding_token") &&
      !values.contains("tokenizer.ggml.add_unknown_token"))
    return;
  values.emplace("gemma3.rope.freq_base", 1e6F);
  values.emplace("tokenizer.ggml.add_space_prefix", false);
  values.emplace("tokenizer.chat_template", std::string(kGemma3Template));
  mend_gemma3_sizes(file.metadata);
  cut_tokens(file);
}

// The first Llama 3 files do not name their pre-tokenizer.
void mend_llama3(GgufMetadata& metadata) {
  constexpr size_t kEndOfTurn = 128009;
  const auto* tokens = metadata.find<std::vector<std::string>>("tokenizer.ggml.tokens");
  if (tokens == nullptr || tokens->size() <= kEndOfTurn || (*tokens)[kEndOfTurn] != "<|eot_id|>") return;
  if (const std::string name = metadata.text("tokenizer.ggml.pre"); name.empty() || name == "default")
    metadata.values["tokenizer.ggml.pre"] = std::string("llama-bpe");
}

}  // namespace

bool is_gemma3(const GgufMetadata& metadata) { return has_architecture(metadata, "gemma3"); }

void mend_ollama_gguf(GgufFile& file) {
  if (is_gemma3(file.metadata)) mend_gemma3(file);
  if (has_architecture(file.metadata, "llama")) mend_llama3(file.metadata);
}

}  // namespace temper
