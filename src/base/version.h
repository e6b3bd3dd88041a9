#pragma once

namespace temper {

const char* version();

}  // namespace temper
