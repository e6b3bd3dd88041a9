#include "infer/session.h"
#include "tiny_llama/tiny_llama.h"

namespace temper {
namespace {

// How often each token is chosen, in percent, when their probabilities are 10, 50, 15 and 25%.
std::vector<int> shares(const SamplingOptions& options) {
  const std::vector<float> logits{std::log(0.1F), std::log(0.5F), std::log(0.15F), std::log(0.25F)};
  Sampler sampler(options);
  std::vector<int> counts(logits.size());
  for (int draw = 0; draw < 40000; ++draw) ++counts[sampler.choose(logits)];
  for (int& count : counts) count = (count + 399) / 400;
  return counts;
}

MATCHER_P(About, percent, "") { return percent == 0 ? arg == 0 : std::abs(arg - percent) <= 2; }

TEST(Sampler, DrawsFromTheDistributionThatTheOptionsDescribe) {
  EXPECT_THAT(shares({0, 0, 1}), ElementsAre(0, 100, 0, 0));
  EXPECT_THAT(shares({1, 0, 1}), ElementsAre(About(10), About(50), About(15), About(25)));
  EXPECT_THAT(shares({0.5, 0, 1}), ElementsAre(About(3), About(72), About(7), About(18)));
  EXPECT_THAT(shares({1, 2, 1}), ElementsAre(0, About(67), 0, About(33)));
  EXPECT_THAT(shares({1, 0, 0.8}), ElementsAre(0, About(56), About(17), About(28)));
  EXPECT_THAT(shares({1, 0, 0}), ElementsAre(0, 100, 0, 0));
  // top-p applies to what top-k leaves: 56% and 28% pass 0.8.
  EXPECT_THAT(shares({1, 3, 0.8}), ElementsAre(0, About(67), 0, About(33)));
}

TEST(Sampler, RefusesLogitsThatAreNotFinite) {
  EXPECT_THAT(error_of([] { Sampler({}).choose(std::vector{1.0F, NAN}); }), HasSubstr("not finite"));
}

TEST(Session, TheCacheGivesPeftsLogitsTokenByTokenAndAfterAChangeOfMind) {
  const TinyLlama t;
  const std::span<const int32_t> ids = t.rows[4]->ids;
  const std::vector<float> wanted = t.expected("logits");
  const int64_t vocabulary = t.model->config().vocabulary;
  Session session(*t.model, std::ssize(ids), 1024);
  const auto expect_prediction = [&](int64_t length) {
    const std::vector<float> row(wanted.begin() + (length - 1) * vocabulary,
                                 wanted.begin() + length * vocabulary);
    EXPECT_LT(relative_error(session.predict(ids.first(length)), row), t.tolerance(1e-5)) << length;
  };
  for (const int64_t length : {1, 2, 3, 20, 21, 21, 7}) expect_prediction(length);
  session.predict(t.rows[1]->ids);
  expect_prediction(std::ssize(ids) - 1);
}

TEST(Session, ALongPromptInPiecesEqualsOnePass) {
  const TinyLlama t;
  TokenBatch batch;
  std::vector<int32_t> ids(1100);
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<int32_t>(i * i % 200);
  batch.add_sequence(ids);
  batch.outputs = {1099};
  const std::vector<float> in_pieces = Session(*t.model, 1100, 1024).predict(ids);
  EXPECT_LT(relative_error(in_pieces, t.logits(batch)), t.tolerance(1e-5));
}

}  // namespace
}  // namespace temper
