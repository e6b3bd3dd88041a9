#include "backend/check/op_table.h"

#include "backend/check/family.h"

namespace temper {
namespace {

template <class Op>
void add_rows(std::vector<OpCase>& table) {
  cases::CasesOf<Op> rows{{table, Op::kInfo.name}};
  cases::checks_of(Op()).add_cases(rows);
}

}  // namespace

const std::vector<OpCase>& op_cases() {
  static const std::vector<OpCase> all = [] {
    std::vector<OpCase> table;
#define TEMPER_ADD_ROWS(Name) add_rows<ops::Name>(table);
    TEMPER_ALL_OPS(TEMPER_ADD_ROWS)
    return table;
  }();
  return all;
}

std::vector<OpCase> cases_like(const ops::Op& op) {
  std::vector<OpCase> table;
  cases::Cases like{table, ops::name_of(op)};
  std::visit([&](const auto& each) { cases::checks_of(each).add_like(like, each); }, op);
  return table;
}

std::vector<OpCase> library_cases_like(const ops::Op& op) {
  std::vector<OpCase> table = cases_like(op);
  cases::Cases forms{table, ops::name_of(op)};
  std::visit([&](const auto& each) { cases::checks_of(each).add_library_forms(forms, each); }, op);
  return table;
}

}  // namespace temper
