#include "fuzzer.h"
#include "text/files/gguf_text.h"

void temper::fuzz(std::string_view input) {
  const Tokenizer tokenizer = text_from_gguf(read_gguf_metadata(as_file(input)), "input").tokenizer;
  tokenizer.decode(ids_of(tokenizer.encode(kAwkwardText)));
}
