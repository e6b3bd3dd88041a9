#pragma once

#include <string>

#include "jobs/export/joints.h"

namespace temper {

// A template for Ollama, in the language of Go's text/template, that can stand between a Modelfile's triple
// quotes.
std::string go_template(const Joints& joints);

}  // namespace temper
