#include "fuzzer.h"
#include "text/tokenizer/readers.h"

void temper::fuzz(std::string_view input) {
  const Tokenizer tokenizer = read_tokenizer_json(as_file(input));
  tokenizer.decode(ids_of(tokenizer.encode(kAwkwardText)));
}
