#pragma once

#include <cstdint>
#include <string>

#include "text/chat/codec.h"
#include "text/tokenizer/tokenizer.h"

namespace temper {

// Turns generated tokens into text as they come. Each chunk is valid UTF-8, and the chunks joined are the
// text of all the tokens decoded at once. Special tokens, and ids beyond the vocabulary, give nothing.
class StreamDecoder {
 public:
  // `continues_text`: the tokens follow text that is already shown, so a leading space is kept.
  // The codec must outlive the decoder.
  StreamDecoder(const TextCodec& codec, bool continues_text)
      : tokenizer_(&codec.tokenizer()), detokenizer_(tokenizer_->decoder(), continues_text) {}

  std::string push(int32_t id) {
    const auto spelling = tokenizer_->spelling(id);
    return spelling && !tokenizer_->is_special(id) ? detokenizer_.push(*spelling) : "";
  }
  // What was held back, such as U+FFFD for an unfinished character.
  std::string finish() { return detokenizer_.finish(); }

 private:
  const Tokenizer* tokenizer_;
  Detokenizer detokenizer_;
};

}  // namespace temper
