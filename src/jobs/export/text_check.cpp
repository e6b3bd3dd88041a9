#include "jobs/export/text_check.h"

#include <fmt/format.h>

#include <algorithm>

#include "jobs/export/joints.h"

namespace temper {

std::string SplitCheck::complaint() const {
  if (chat_differs) return "splits this model's chats into other tokens than training did";
  if (rows_differing == 0) return "";
  return fmt::format("splits {} of the {} rows into other tokens than training did", rows_differing, rows);
}

SplitCheck compare_splits(const TextCodec& trained, const Tokenizer& exported,
                          std::span<const Example> rows) {
  const auto differs = [&](const std::vector<int32_t>& ids) {
    const std::string text = trained.decode(ids);
    return ids_of(exported.encode(text)) != ids_of(trained.tokenizer().encode(text));
  };
  const auto chat = sample_chat_prompt(trained);
  return {.chat_differs = chat && differs(*chat),
          .rows = std::ssize(rows),
          .rows_differing = std::ranges::count_if(rows, differs, &Example::ids)};
}

}  // namespace temper
