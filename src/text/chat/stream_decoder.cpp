#include "text/chat/stream_decoder.h"

#include "text/tokenizer/tokenizer.h"

namespace temper {

StreamDecoder::StreamDecoder(const TextCodec& codec, bool continues_text)
    : tokenizer_(&codec.tokenizer()), detokenizer_(tokenizer_->decoder(), continues_text) {}

std::string StreamDecoder::push(int32_t id) {
  const std::optional<std::string_view> spelling = tokenizer_->spelling(id);
  return spelling && !tokenizer_->is_special(id) ? detokenizer_.push(*spelling) : "";
}

}  // namespace temper
