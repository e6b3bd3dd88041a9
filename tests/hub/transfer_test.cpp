// Redirects, tokens, proxies, and transfers that break.
#include "hub/fake_hub.h"
#include "hub/http.h"

namespace temper {
namespace {

using ::testing::Each;
using ::testing::IsEmpty;
using ::testing::Not;

std::vector<std::string> values_of(const std::string& header, const std::vector<Request>& requests) {
  std::vector<std::string> values;
  values.reserve(requests.size());
  for (const Request& request : requests) values.push_back(request.header(header));
  return values;
}

TEST_F(HubTest, FollowsRedirectsAndKeepsTheTokenAtTheHub) {
  set("HF_TOKEN", "hf_secret");
  redirect_like_the_real_hub();
  const Path snapshot = download();
  EXPECT_EQ(contents(snapshot / "config.json"), "config");
  EXPECT_EQ(contents(cache() / "blobs" / etag(kWeights)), files[kWeights]);
  EXPECT_THAT(values_of("Authorization", hub.take_requests()),
              AllOf(Not(IsEmpty()), Each("Bearer hf_secret")));
  EXPECT_THAT(values_of("Authorization", storage.take_requests()), ElementsAre(""));
}

TEST_F(HubTest, ALookUpThatLeavesTheHubGoesWithoutTheToken) {
  set("HF_TOKEN", "hf_secret");
  alter = [&](const Request& request, Response& response) {
    if (!request.target.ends_with(kWeights)) return;
    // With no scheme, this looks like a relative redirect.
    response = {302, {{"X-Repo-Commit", commit}, {"Location", storage.url().substr(5) + request.target}}};
  };
  EXPECT_EQ(contents(download() / kWeights), files[kWeights]);
  EXPECT_THAT(values_of("Authorization", storage.take_requests()), ElementsAre("", ""));
}

TEST_F(HubTest, CredentialsStayBehindWhereverARedirectLeads) {
  set("HF_TOKEN", "hf_secret");
  Server elsewhere([&](const Request& request) {
    return Response{302, {{"Location", hub.url() + "/back/" + file_in(request)}}};
  });
  alter = [&](const Request& request, Response& response) {
    if (request.method == "GET" && !request.target.starts_with("/back/"))
      response = {302, {{"Location", elsewhere.url().substr(5) + request.target}}};
  };
  download();
  EXPECT_THAT(values_of("Authorization", elsewhere.take_requests()), ElementsAre("", "", ""));
  for (const Request& request : hub.take_requests())
    EXPECT_EQ(request.header("Authorization"),
              request.target.starts_with("/back/") ? "" : "Bearer hf_secret");

  std::filesystem::remove_all(cache());
  set("HF_TOKEN", std::nullopt);
  set("HF_ENDPOINT", "http://user:password@" + hub.url().substr(7));
  download();
  EXPECT_THAT(hub.take_requests().front().header("Authorization"), ::testing::StartsWith("Basic "));
  EXPECT_THAT(values_of("Authorization", elsewhere.take_requests()), ElementsAre("", "", ""));
}

TEST(HubOrigin, IsTheSchemeHostAndPort) {
  EXPECT_EQ(origin_of("HTTPS://user:password@Hub.Example:443/a?b"), "https://hub.example");
  EXPECT_EQ(origin_of("http://hub.example:443/"), "http://hub.example:443");
  EXPECT_EQ(origin_of("https://hub.example@other.example/"), "https://other.example");
  EXPECT_EQ(origin_of("ftp://hub.example/"), std::nullopt);
  EXPECT_EQ(origin_of("hub.example"), std::nullopt);
}

TEST_F(HubTest, RefusesEndlessAndLocalRedirects) {
  answer_everything_with({302, {{"Location", "/again"}}});
  EXPECT_THAT(refusal(), HasSubstr("more than 10 times"));
  answer_everything_with({302, {{"Location", "file://" + home.write("private", "x").string()}}});
  EXPECT_THAT(refusal(), HasSubstr("not HTTPS"));
}

TEST_F(HubTest, TakesTheTokenFromTheVariableOrElseTheStoredFile) {
  const auto token_sent = [&] {
    download();
    return hub.take_requests().back().header("Authorization");
  };
  EXPECT_EQ(token_sent(), "");
  home.write("token", "\xEF\xBB\xBFhf_stored\r\n");
  EXPECT_EQ(token_sent(), "Bearer hf_stored");
  set("HF_TOKEN_PATH", home.write("other", "hf_other"));
  EXPECT_EQ(token_sent(), "Bearer hf_other");
  set("HF_TOKEN", "hf_variable");
  EXPECT_EQ(token_sent(), "Bearer hf_variable");
  set("HF_TOKEN", "hf_secret\r\nHost: x");
  EXPECT_THAT(refusal(), AllOf(HasSubstr("HF_TOKEN"), Not(HasSubstr("hf_secret"))));
}

TEST_F(HubTest, RefusesMalformedSettings) {
  set("HF_HUB_DOWNLOAD_TIMEOUT", "soon");
  EXPECT_THAT(refusal(), AllOf(HasSubstr("HF_HUB_DOWNLOAD_TIMEOUT"), HasSubstr("soon")));
  set("HF_ENDPOINT", hub.url().substr(7));
  EXPECT_THAT(refusal(), HasSubstr("HF_ENDPOINT"));
}

TEST_F(HubTest, EachRefusalHasItsRemedyAndIsNotRetried) {
  const std::vector<std::pair<Response, std::string>> cases{
      {{401, {{"X-Error-Code", "GatedRepo"}}},
       "ask for access at " + hub.url() + "/acme/tiny, then set HF_TOKEN"},
      {{401}, "if it is private, set HF_TOKEN"},
      {{404, {{"X-Error-Code", "RepoNotFound"}}}, "no such model; check the spelling"},
      {{404}, "no such folder"},
      {{404, {{"X-Error-Code", "RevisionNotFound"}}}, "no branch, tag or commit \"main\""},
      {{403}, "access is refused"},
      {{418}, "HTTP 418"},
      {{200, {}, "Log in to use this Wi-Fi"}, "does not answer as a Hugging Face hub"},
  };
  for (const auto& [response, message] : cases) {
    answer_everything_with(response);
    EXPECT_THAT(refusal(), AllOf(HasSubstr("acme/tiny: "), HasSubstr(message)));
    // After a bare 404, the list of files is asked for too.
    EXPECT_EQ(hub.take_requests().size(), response.status == 404 && response.headers.empty() ? 2 : 1);
  }
  set("HF_TOKEN", "hf_secret");
  answer_everything_with({403, {{"X-Error-Code", "GatedRepo"}, {"X-Error-Message", "not for hf_secret"}}});
  EXPECT_THAT(refusal(), AllOf(HasSubstr("check that your token"), Not(HasSubstr("hf_secret"))));
  answer_everything_with({401, {{"X-Error-Message", "Invalid credentials in Authorization header"}}});
  EXPECT_THAT(refusal(), HasSubstr("does not accept your token"));
}

TEST_F(HubTest, UsesAProxyFromAVariableInEitherCase) {
  Server proxy([this](const Request& request) { return serve(request); });
  for (const char* name : {"http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"}) {
    const ScopedEnvironment variable(name, proxy.url());
    download();
    EXPECT_THAT(proxy.take_requests().at(0).target, ::testing::StartsWith(hub.url())) << name;
    EXPECT_THAT(hub.take_requests(), IsEmpty()) << name;
    for (const char* exception : {"no_proxy", "NO_PROXY"}) {
      const ScopedEnvironment direct(exception, "127.0.0.1");
      download();
      EXPECT_THAT(hub.take_requests(), Not(IsEmpty())) << name << " " << exception;
    }
  }
}

TEST_F(HubTest, RetriesABusyServerAFewTimes) {
  answer_everything_with({503});
  EXPECT_THAT(refusal(), HasSubstr("HTTP 503"));
  EXPECT_EQ(hub.take_requests().size(), 4);
  EXPECT_THAT(pauses_ms, ElementsAre(1000, 2000, 4000));
  alter = [count = 0](const Request&, Response& response) mutable {
    if (++count % 3 != 0) response = {429, {}, "Too many requests"};
  };
  EXPECT_EQ(contents(download() / kWeights), files[kWeights]);
}

TEST_F(HubTest, ResumesForAsLongAsEachAttemptGetsFurther) {
  std::vector<std::string> ranges;
  alter = [&](const Request& request, Response& response) {
    if (!gets_weights(request)) return;
    ranges.push_back(request.header("Range"));
    response.cut_after = 20000;
  };
  EXPECT_EQ(contents(download() / kWeights), files[kWeights]);
  EXPECT_THAT(ranges, ElementsAre("", "bytes=20000-", "bytes=40000-", "bytes=60000-", "bytes=80000-"));
}

TEST_F(HubTest, ALaterRunResumesThroughARedirect) {
  alter = [](const Request& request, Response& response) {
    if (gets_weights(request)) response.cut_after = response.status == 200 ? 1000 : 0;
  };
  EXPECT_THAT(refusal(), HasSubstr("model.safetensors stopped at 1000 of 88890 bytes"));
  const Path partial = cache() / "blobs" / (etag(kWeights) + ".incomplete");
  EXPECT_EQ(contents(partial), files[kWeights].substr(0, 1000));
  EXPECT_FALSE(std::filesystem::is_symlink(cache() / "snapshots" / commit / kWeights));

  redirect_like_the_real_hub();
  EXPECT_EQ(contents(download() / kWeights), files[kWeights]);
  EXPECT_THAT(values_of("Range", storage.take_requests()), ElementsAre("bytes=1000-"));
  EXPECT_FALSE(std::filesystem::exists(partial));
}

TEST_F(HubTest, CopesWithAnyLeftoverAndWithAServerWithoutRanges) {
  alter = [&](const Request& request, Response& response) {
    response = serve({request.method, request.target});
  };
  const std::string blob = "hub/models--acme--tiny/blobs/" + etag(kWeights);
  for (const std::string& leftover : {files[kWeights].substr(0, 9), files[kWeights], files[kWeights] + "x"}) {
    std::filesystem::remove(home.path() / blob);
    home.write(blob + ".incomplete", leftover);
    EXPECT_EQ(contents(download() / kWeights), files[kWeights]) << leftover.size();
  }
}

TEST_F(HubTest, NeverKeepsAFileOfTheWrongSize) {
  const std::string weights = files[kWeights];
  const std::map<std::string, std::string> no_length{{"Content-Length", ""}};
  const std::vector<std::pair<Response, std::string>> cases{
      {{200, {}, "short"}, "wanted 88890 bytes, but the server sends 5"},
      {{200, no_length, weights + "x"}, "the server sends more"},
      {{200, no_length, "short"}, "stopped at 5 of 88890 bytes"},
      {{206, {{"Content-Range", "bytes 0-88889/88890"}}, weights}, "wanted bytes 5-88889/88890"},
  };
  for (const auto& each : cases) {
    alter = [&](const Request& request, Response& response) {
      if (gets_weights(request)) response = each.first;
    };
    EXPECT_THAT(refusal(), HasSubstr(each.second));
    EXPECT_FALSE(std::filesystem::exists(cache() / "blobs" / etag(kWeights)));
  }
}

TEST_F(HubTest, RefusesASizeThatIsAbsurdOrDoesNotFitTheDisk) {
  alter = [](const Request&, Response& response) { response.headers["X-Linked-Size"] = "-1"; };
  EXPECT_THAT(refusal(), HasSubstr("expected its size"));
  alter = [](const Request&, Response& response) {
    response.headers["X-Linked-Size"] = "9000000000000000000";
  };
  EXPECT_THAT(refusal(), HasSubstr("make room"));
}

}  // namespace
}  // namespace temper
