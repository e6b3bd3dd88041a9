#pragma once

#include "cli/program.h"
#include "server/client.h"

namespace temper::server {

// `temper serve` as a process, in the folder of the tiny model.
class Serving : public Cli {
 protected:
  // `prefix` may set variables.
  void start(const std::string& arguments, const std::string& prefix = "") {
    const std::string script = fmt::format("cd '{}' && echo $$ && {} exec '" TEMPER_PROGRAM
                                           "' serve {} --device cpu --port 0 --json 2>log",
                                           folder.path().string(), prefix, arguments);
    output_ = popen(script.c_str(), "r");
    process_ = std::stoi(next_line());
    const std::string line = next_line();
    ASSERT_FALSE(line.empty()) << read("log");
    announced = Json::parse(line);
  }

  // The exit status.
  int stop(int signal) {
    kill(process_, signal);
    const int status = pclose(std::exchange(output_, nullptr));
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
  }
  void TearDown() override {
    if (output_ != nullptr) stop(SIGKILL);
  }

  // Empty if the server has a key.
  std::string token() const {
    const std::string address = announced["page_url"];
    return address.substr(std::min(address.find('='), address.size() - 1) + 1);
  }

  Json announced;

 private:
  std::string next_line() {
    std::array<char, 4096> line{};
    return std::fgets(line.data(), line.size(), output_) != nullptr ? line.data() : "";
  }

  std::FILE* output_ = nullptr;
  int process_ = 0;
};

}  // namespace temper::server
