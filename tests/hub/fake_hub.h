#pragma once

#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <array>
#include <list>
#include <string>

#include "hub/hub.h"
#include "hub/server.h"
#include "support/support.h"

namespace temper {

// A hub that holds the model "acme/tiny", its storage on a second port, and an environment that leads to
// them and to an empty cache.
class HubTest : public ::testing::Test {
 protected:
  static constexpr const char* kWeights = "model.safetensors";

  HubTest() {
    for (const char* name :
         {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE",
          "HF_HUB_OFFLINE", "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT", "http_proxy", "HTTP_PROXY",
          "all_proxy", "ALL_PROXY", "no_proxy", "NO_PROXY"}) {
      set(name, std::nullopt);
    }
    set("HF_ENDPOINT", hub.url());
    set("HF_HOME", home.path());
    for (int i = 0; i < 20000; ++i) files[kWeights] += std::to_string(i);
  }

  ~HubTest() override {
    while (!variables_.empty()) variables_.pop_back();
  }

  void set(const char* name, const std::optional<std::string>& value) {
    variables_.emplace_back(name, value);
  }

  // locate_model, with the pauses between attempts noted in `pauses_ms` instead of made.
  Path download(ModelFiles which = ModelFiles::kAll, const std::string& id = "acme/tiny") {
    HubSettings settings = HubSettings::from_environment();
    settings.sleep = [this](std::chrono::milliseconds time) { pauses_ms.push_back(time.count()); };
    return download_model(id, which, settings, {.gguf = gguf_check});
  }

  std::string refusal(const std::string& id = "acme/tiny") {
    return error_of([&] { download(ModelFiles::kAll, id); });
  }

  static std::string log_of(const std::function<void()>& action) {
    ::testing::internal::CaptureStderr();
    EXPECT_NO_THROW(action());
    return ::testing::internal::GetCapturedStderr();
  }

  static std::string contents(const Path& file) { return read_file(file, 1 << 20); }
  static bool gets_weights(const Request& request) {
    return request.method == "GET" && request.target.ends_with(kWeights);
  }

  // As it is written in the address.
  static std::string file_in(const Request& request) {
    constexpr std::string_view kBeforeRevision = "/resolve/";
    const size_t at = request.target.find(kBeforeRevision);
    if (at == std::string::npos) return Path(request.target).filename();
    return request.target.substr(request.target.find('/', at + kBeforeRevision.size()) + 1);
  }

  Path cache() const { return home.path() / "hub/models--acme--tiny"; }
  Path blob(const std::string& file) const { return cache() / "blobs" / etag(file); }

  static std::string hash_of(const std::string& bytes, const EVP_MD* kind) {
    std::array<unsigned char, EVP_MAX_MD_SIZE> hash{};
    unsigned int length = 0;
    EVP_Digest(bytes.data(), bytes.size(), hash.data(), &length, kind, nullptr);
    return fmt::format("{:02x}", fmt::join(hash.begin(), hash.begin() + length, ""));
  }

  // As on huggingface.co: the SHA-256 of weights, and git's id of other files.
  std::string etag(const std::string& file) const {
    const std::string& bytes = files.at(file);
    if (mirror_etag) return mirror_etag(bytes);
    if (file.ends_with(".safetensors") || file.ends_with(".gguf")) return hash_of(bytes, EVP_sha256());
    return hash_of(fmt::format("blob {}{}{}", bytes.size(), '\0', bytes), EVP_sha1());
  }

  void use_etags_that_are_no_hashes() {
    mirror_etag = [](const std::string& bytes) {
      return fmt::format("5af5-{:x}", std::hash<std::string>()(bytes));
    };
  }

  // The files whose bytes the hub was asked for since the last call.
  std::vector<std::string> downloads() {
    std::vector<std::string> names;
    for (const Request& request : hub.take_requests()) {
      if (request.method == "GET") names.push_back(file_in(request));
    }
    return names;
  }

  Response serve(const Request& request) const {
    const std::string name = file_in(request);
    if (!files.contains(name)) return {404, {{"X-Error-Code", "EntryNotFound"}, {"X-Repo-Commit", commit}}};
    Response response{200, {{"ETag", '"' + etag(name) + '"'}, {"X-Repo-Commit", commit}}, files.at(name)};
    if (const std::string range = request.header("Range"); !range.empty()) {
      const size_t first = std::stoul(range.substr(range.find('=') + 1));
      const size_t size = response.body.size();
      const size_t last = range.ends_with('-') ? size - 1 : std::stoul(range.substr(range.find('-') + 1));
      response.status = 206;
      response.headers["Content-Range"] = fmt::format("bytes {}-{}/{}", first, last, size);
      response.body = response.body.substr(first, last + 1 - first);
    }
    return response;
  }

  // As huggingface.co does: weights go to storage, and small files to another path of the hub.
  void redirect_like_the_real_hub() {
    alter = [this](const Request& request, Response& response) {
      if (response.status == 404 || request.target.starts_with("/api/")) return;
      const std::string name = Path(request.target).filename();
      response = {307, {{"X-Repo-Commit", commit}, {"X-Linked-Etag", '"' + etag(name) + '"'}}, "Redirecting"};
      response.headers["Location"] = "/api/resolve-cache/" + name;
      if (name != kWeights) return;
      response.status = 302;
      response.headers["Location"] = storage.url() + "/signed/" + name;
      response.headers["X-Linked-Size"] = std::to_string(files.at(name).size());
    };
  }

  void answer_everything_with(const Response& fixed) {
    alter = [fixed](const Request&, Response& response) { response = fixed; };
  }

  TemporaryFolder home;
  std::string commit = std::string(40, 'a');
  std::map<std::string, std::string> files{
      {"config.json", "config"}, {"tokenizer.json", "tokens"}, {"README.md", "read me"}};
  std::function<void(const Request&, Response&)> alter;  // changes the hub's answers
  std::function<std::string(const std::string& bytes)> mirror_etag;
  GgufCheck gguf_check;
  std::vector<int64_t> pauses_ms;

  Server storage{[this](const Request& request) {
    Response response = serve(request);
    response.headers["ETag"] = "\"the-storage-has-its-own\"";
    response.headers.erase("X-Repo-Commit");
    return response;
  }};
  Server hub{[this](const Request& request) {
    Response response = serve(request);
    if (alter) alter(request, response);
    return response;
  }};

 private:
  std::list<ScopedEnvironment> variables_;
};

}  // namespace temper
