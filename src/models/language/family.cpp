#include "models/language/family.h"

namespace temper {

std::span<const Family> families() {
#define TEMPER_LIST_FAMILY(name) name::family(),
  static const std::vector<Family> all{TEMPER_FAMILIES(TEMPER_LIST_FAMILY)};
  return all;
}

}  // namespace temper
