#pragma once

#include <set>

#include "server/serving.h"
#include "web/locks.h"

namespace temper::server {

// The workspace is `runs`, and holds `tiny` and `rows.jsonl`. What lies beside it is outside.
class Page : public Serving {
 protected:
  Page() {
    make_folders(inside(""));
    fs::copy(folder.path() / "model", inside("tiny"));
    fs::copy(folder.path() / "rows.jsonl", inside("rows.jsonl"));
  }
  void TearDown() override {
    Serving::TearDown();
    for (const auto& entry : fs::recursive_directory_iterator(inside(""))) {
      if (entry.path().extension() == ".log") web::terminate_holders(entry.path());
    }
  }

  void start_page(const std::string& arguments = "") {
    start(arguments + " --threads 1", "HF_HUB_OFFLINE=1 HF_HOME=\"$PWD/hub\"");
  }
  Path inside(const std::string& name) const { return folder.path() / "runs" / name; }

  std::string own_headers() const { return "Host: localhost\r\nAuthorization: Bearer " + token() + "\r\n"; }
  Reply ask(const std::string& line, const std::string& body = "") const {
    return ask(line, body, own_headers());
  }
  Reply ask(const std::string& line, const std::string& body, const std::string& headers) const {
    return Client(announced["port"]).ask(request_text(line, body, headers));
  }
  Json accepted(const std::string& line, const Json& body = Json::object()) const {
    const Reply reply = ask(line, to_text(body));
    EXPECT_EQ(reply.status, 200) << line << reply.body;
    return reply.json();
  }
  std::string refusal(const std::string& line, const Json& body = Json::object()) const {
    const Reply reply = ask(line, to_text(body));
    EXPECT_EQ(reply.status / 100, 4) << line << to_text(body) << reply.body;
    return reply.status == 200 ? "" : reply.error()["message"].get<std::string>();
  }

  static Json recipe(const Json& options = Json::object(), const std::string& model = "tiny",
                     const std::string& data = "rows.jsonl") {
    return {{"model", model}, {"data", data}, {"options", options}};
  }
  Json run(const std::string& name) const { return accepted("GET /api/run?run=" + name); }
  bool becomes(const std::string& name, const std::string& state) const {
    return eventually([&] { return run(name)["state"] == state; });
  }
  // `index` is among the run's exports.
  bool exports(const std::string& name, size_t index) const {
    eventually(
        [&] { return !std::set<Json>{"queued", "running"}.contains(run(name)["exports"][index]["state"]); });
    return run(name)["exports"][index]["state"] == "finished";
  }
  std::string download(const std::string& query) const {
    return ask("GET " + accepted("POST /api/run/download?" + query)["url"].get<std::string>()).body;
  }
};

}  // namespace temper::server
