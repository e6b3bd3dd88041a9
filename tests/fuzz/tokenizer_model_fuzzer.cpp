#include "fuzzer.h"
#include "text/tokenizer/readers.h"

void temper::fuzz(std::string_view input) {
  const Tokenizer tokenizer = parse_tokenizer_model(input);
  tokenizer.decode(ids_of(tokenizer.encode(kAwkwardText)));
}
