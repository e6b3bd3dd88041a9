#pragma once

#include <sys/wait.h>

#include <cstdlib>
#include <sstream>

#include "base/json.h"
#include "support/support.h"

namespace temper {

namespace fs = std::filesystem;
using ::testing::StartsWith;

struct Outcome {
  int status;
  std::string out, err;

  Json json() const { return Json::parse(out); }
  std::string last_line() const { return err.substr(err.rfind('\n', err.size() - 2) + 1); }
};

inline std::vector<Json> lines_of(const std::string& text) {
  std::vector<Json> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(Json::parse(line));
  return lines;
}

// Commands run in a folder that holds `model`, `adapter` and `rows.jsonl`.
class Cli : public ::testing::Test {
 protected:
  Cli() { fs::copy(fixture("tiny_llama"), folder.path(), fs::copy_options::recursive); }

  Outcome shell(const std::string& script, const std::string& input = "") const {
    folder.write("in", input);
    const std::string command = "cd '" + folder.path().string() +
                                "' && export TEMPER_DEVICE=cpu HF_HUB_OFFLINE=1 HF_HOME=hub" +
                                " T='" TEMPER_PROGRAM "' && { " + script + "\n} <in >stdout 2>stderr";
    const int status = std::system(command.c_str());
    return {WEXITSTATUS(status), read("stdout"), read("stderr")};
  }

  Outcome temper(const std::string& arguments, const std::string& input = "") const {
    return shell("\"$T\" " + arguments, input);
  }
  std::string read(const std::string& name) const { return read_file(folder.path() / name, 16 * kMiB); }

  void expect_failure(const std::string& arguments, const std::string& message) const {
    const Outcome outcome = temper(arguments);
    EXPECT_EQ(outcome.status, 1) << arguments;
    if (arguments.find("--json") == std::string::npos) {
      EXPECT_EQ(outcome.out, "");
    } else {
      EXPECT_THAT(Json::parse(outcome.out).at("error").at("message").get<std::string>(), HasSubstr(message));
    }
    EXPECT_THAT(outcome.last_line(), AllOf(StartsWith("error: "), HasSubstr(message)));
  }

  TemporaryFolder folder;
};

}  // namespace temper
