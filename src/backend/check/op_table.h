#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "backend/backend.h"

// The one table of op cases, which every backend must pass.
namespace temper {

class CaseTensors;

struct OpCase {
  std::string name;  // the op's name, a slash and what sets the case apart: "matmul/nt_70x33x172_lora16"
  std::function<ops::Op(CaseTensors&)> make;
};

const std::vector<OpCase>& op_cases();

// Small cases with the types, options and head size of `op`, for which a GPU launches the same kernels.
// Cases of the same name are the same.
std::vector<OpCase> cases_like(const ops::Op& op);
// cases_like(op), and the other forms for which a vendor's library has kernels of its own.
std::vector<OpCase> library_cases_like(const ops::Op& op);

// Has `tested` compile all that the cases need, at once and so in parallel.
void prepare_cases(const std::vector<OpCase>& cases, Backend& tested, Backend& trusted);

// Returns nullopt if `tested` agrees with `trusted` (see compare_op.h), writes nothing but its outputs and
// gives the same bits twice. Otherwise one line: which operand, which element and both values.
std::optional<std::string> check_case(const OpCase& op_case, Backend& tested, Backend& trusted);

}  // namespace temper
