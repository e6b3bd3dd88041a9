// Rate limits, and tokens that have expired.
#include <unistd.h>

#include "hub/fake_hub.h"
#include "hub/http.h"
#include "hub/pipelines.h"

namespace temper {
namespace {

class HubAccess : public HubTest {
 protected:
  void refuse_tokens_and_answer_others_with(const std::optional<Response>& fixed) {
    alter = [fixed](const Request& request, Response& response) {
      if (fixed) response = *fixed;
      if (!request.header("Authorization").empty())
        response = {401, {{"X-Error-Message", "hf_old has expired"}}};
    };
  }
};

TEST(HubWait, IsTheLongestThatTheHeadersAskFor) {
  const auto wait = [](const std::map<std::string, std::string>& headers) {
    return requested_wait_s({.status = 429, .headers = headers});
  };
  EXPECT_EQ(wait({{"ratelimit", R"("api";r=0;t=55)"}}), 55);
  EXPECT_EQ(wait({{"ratelimit", R"("a"; t=9; r=0, "b";r=7;t=99, "c";r=0;t=20;pk=:YQ==:)"}}), 20);
  EXPECT_EQ(wait({{"ratelimit", R"("api";r=3;t=55)"}}), std::nullopt);
  EXPECT_EQ(wait({{"ratelimit", R"("api";r=0;t=55)"}, {"retry-after", "120"}}), 120);
  EXPECT_EQ(
      wait({{"retry-after", "Wed, 21 Oct 2015 07:28:00 GMT"}, {"date", "Wed, 21 Oct 2015 07:26:30 GMT"}}),
      90);
  EXPECT_EQ(wait({{"retry-after", "Wednesday, 21-Oct-15 07:28:00 GMT"}}), 0);
  EXPECT_GT(wait({{"retry-after", "Fri, 01 Jan 2100 00:00:00 GMT"}}), 86400);
  for (const char* nonsense : {"", "soon", "-5", "99999999999999999999"})
    EXPECT_EQ(wait({{"retry-after", nonsense}, {"ratelimit", nonsense}}), std::nullopt) << nonsense;
}

#if __has_include(<rapidcheck.h>)
TEST(HubWait, IsNeverNegativeAndSurvivesAnyOtherQuota) {
  const auto piece =
      rc::gen::element<std::string>(";r=", ";t=", "0", "7", "-", ",", ";", " ", "\"", "GMT", "Jan", ":");
  EXPECT_TRUE(rc::check([&] {
    std::string noise;
    for (const std::string& each : *rc::gen::container<std::vector<std::string>>(piece)) noise += each;
    const int64_t seconds = *rc::gen::inRange(0, 1000);
    RC_ASSERT(requested_wait_s({.headers = {{"ratelimit", noise}, {"retry-after", noise}}}).value_or(0) >= 0);
    const std::string header = fmt::format(R"({}, "api";r=0;t={})", noise, seconds);
    RC_ASSERT(requested_wait_s({.headers = {{"ratelimit", header}}}).value_or(-1) >= seconds);
  }));
}
#endif

TEST_F(HubAccess, WaitsForAsLongAsTheHubAsks) {
  alter = [looked = 0, got = 0](const Request& request, Response& response) mutable {
    if (++looked == 1) response = {429, {{"RateLimit", R"("resolvers";r=0;t=280)"}}};
    if (gets_weights(request) && ++got <= 5) response = {got == 1 ? 503 : 429, {{"Retry-After", "30"}}};
  };
  EXPECT_THAT(log_of([&] { download(); }),
              AllOf(HasSubstr("HTTP 429; the limit is higher after `hf auth login`); waiting 280 s"),
                    HasSubstr("(HTTP 503); waiting 30 s")));
  EXPECT_THAT(pauses_ms, ElementsAre(281000, 31000, 31000, 31000, 31000, 31000));
}

TEST_F(HubAccess, GivesUpAtOnceOnALongWaitAndAfterFiveShortOnes) {
  for (const std::string seconds : {"601", "9223372036854775807"}) {
    answer_everything_with({429, {{"Retry-After", seconds}}});
    EXPECT_THAT(refusal(), HasSubstr("a wait of " + seconds + " s, and the limit is 600 s"));
  }
  EXPECT_TRUE(pauses_ms.empty());
  answer_everything_with({429, {{"Retry-After", "600"}}});
  EXPECT_THAT(refusal(), HasSubstr("even after 5 waits"));
  EXPECT_EQ(pauses_ms, std::vector<int64_t>(5, 601000));
}

TEST_F(HubAccess, ACompleteCopyIsUsedInsteadOfWaiting) {
  download();
  answer_everything_with({429, {{"Retry-After", "30"}}});
  EXPECT_THAT(log_of([&] { download(); }), AllOf(HasSubstr("using the cached copy"), HasSubstr("HTTP 429")));
  EXPECT_TRUE(pauses_ms.empty());
}

TEST_F(HubAccess, APublicModelComesWithoutATokenThatHasExpired) {
  home.write("token", "hf_old");
  refuse_tokens_and_answer_others_with(std::nullopt);
  const std::string log = log_of([&] {
    EXPECT_FALSE(has_pipeline_index("acme/tiny"));
    hub.take_requests();
    EXPECT_EQ(contents(download() / kWeights), files[kWeights]);
  });
  EXPECT_THAT(log, AllOf(HasSubstr("your token (the stored one), which may have expired"),
                         HasSubstr("hf auth login")));
  EXPECT_EQ(log.find("warning"), log.rfind("warning"));
  EXPECT_EQ(log.find("hf_old"), std::string::npos);
  const std::vector<Request> requests = hub.take_requests();
  for (size_t i = 0; i < requests.size(); ++i) EXPECT_EQ(requests[i].header("Authorization").empty(), i > 0);
}

TEST_F(HubAccess, AModelThatNeedsATokenBlamesTheOneThatHasExpired) {
  home.write("token", "hf_old");
  for (const Response& response : {Response{401}, Response{404, {{"X-Error-Code", "RepoNotFound"}}},
                                   Response{401, {{"X-Error-Code", "GatedRepo"}}}}) {
    refuse_tokens_and_answer_others_with(response);
    EXPECT_THAT(refusal(), AllOf(HasSubstr("may have expired"), HasSubstr("run `hf auth login`")));
    EXPECT_THAT(refusal("acme/tiny:Q4_K_M"), HasSubstr("may have expired"));
    const ScopedEnvironment variable("HF_TOKEN", "hf_old");
    EXPECT_THAT(refusal(), HasSubstr("set HF_TOKEN to a valid token, or unset it and run `hf auth login`"));
  }
}

TEST(LocalModel, AFolderThatMayNotBeEnteredIsNotTakenForAnImageModel) {
  const TemporaryFolder folder;
  std::filesystem::permissions(folder.path(), std::filesystem::perms::none);
  const auto ask_as_a_user = [&] {
    constexpr uid_t kNobody = 65534;
    if (getuid() == 0 && setuid(kNobody) != 0) _exit(2);
    _exit(has_pipeline_index(folder.path()) ? 1 : 0);
  };
  EXPECT_EXIT(ask_as_a_user(), ::testing::ExitedWithCode(0), "");
  std::filesystem::permissions(folder.path(), std::filesystem::perms::owner_all);
}

}  // namespace
}  // namespace temper
