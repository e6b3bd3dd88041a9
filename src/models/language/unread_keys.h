#pragma once

#include "models/language/config_reader.h"

namespace temper {

// An Error for a key of `given`, a config.json without the family's defaults, that may change the mathematics
// and that the family has not claimed.
void refuse_unclaimed_keys(const Json& given, const ConfigReader& reader);

// DecoderConfig::family_settings.
std::map<std::string, std::string> family_settings(const ConfigReader& reader);

}  // namespace temper
