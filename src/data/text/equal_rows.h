#pragma once

#include "data/text/packing.h"

// Rows that give each other's answers away. A row is an example with those that continue its chat. Its prompt
// is all that comes before its last answer; plain text has none.
namespace temper {

// Groups the examples by their row.
std::vector<Rows> single_rows(const Rows& examples);

// Groups of rows, in the order of their first. Equal rows are together, and so are rows of which one answers
// the other's prompt, unless over a tenth of all rows answer it: that is a task, such as "Write a poem".
std::vector<Rows> related_rows(const Rows& examples);

int64_t count_rows(const Rows& examples);
int64_t count_distinct_rows(const Rows& examples);

// Counts of held-out rows.
struct Overlap {
  int64_t equal = 0;        // to a row that is trained
  int64_t same_prompt = 0;  // not equal, but a trained row answers its prompt
};

Overlap overlap_of(const Rows& held_out, const Rows& trained);

}  // namespace temper
