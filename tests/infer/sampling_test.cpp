#include "infer/served.h"

namespace temper {
namespace {

// The sampling options as their comments define them, from the model's own log-probabilities. Those are the
// logits less one number, which `offset` adds back, since the repetition penalty depends on their signs.
int32_t choice_by_definition(const GenerationRequest& request, std::span<const int32_t> answer,
                             const std::vector<TokenLogprob>& logprobs, double offset, double uniform) {
  const SamplingOptions& options = request.sampling;
  std::vector<std::pair<double, int32_t>> order;
  for (const auto& [id, logprob] : logprobs) {
    double logit = logprob + offset;
    const auto times = static_cast<double>(std::count(answer.begin(), answer.end(), id));
    if (times > 0 || std::count(request.prompt.begin(), request.prompt.end(), id) > 0)
      logit = logit > 0 ? logit / options.repetition_penalty : logit * options.repetition_penalty;
    logit -= (times > 0 ? options.presence_penalty : 0) + times * options.frequency_penalty;
    order.emplace_back(-(logit + (options.logit_bias.contains(id) ? options.logit_bias.at(id) : 0)), id);
  }
  std::sort(order.begin(), order.end());
  if (options.temperature == 0) return order[0].second;
  if (options.top_k > 0) order.resize(options.top_k);
  std::vector<double> running;
  size_t likely = 0;
  for (const auto& each : order) {
    const double weight = std::exp((order[0].first - each.first) / options.temperature);
    running.push_back((running.empty() ? 0 : running.back()) + weight);
    likely += weight >= options.min_p ? 1 : 0;
  }
  const size_t nucleus =
      std::lower_bound(running.begin(), running.end(), options.top_p * running.back()) - running.begin() + 1;
  const double total = running[std::min(likely, nucleus) - 1];
  return order[std::upper_bound(running.begin(), running.end(), uniform * total) - running.begin()].second;
}

TEST(Engine, SamplesAsItsOptionsAreDefined) {
  const Served served;
  Engine engine = served.engine({.context = 64, .cache_tokens = 256, .streams = 5, .chunk = 20});
  const std::map<int32_t, float> favourites{{5, 6}, {6, 5.5}, {7, 5}, {300, 5}};
  std::map<RequestId, GenerationRequest> requests;
  for (const SamplingOptions& options : std::vector<SamplingOptions>{
           {.temperature = 1, .top_p = 1, .seed = 1},
           {.temperature = 0.5, .top_k = 20, .top_p = 0.8, .seed = 2},
           {.temperature = 1.5, .top_p = 1, .min_p = 0.4, .seed = 3},
           {.temperature = 0, .repetition_penalty = 3},
           {.temperature = 0, .repetition_penalty = 0.4, .logit_bias = {{5, 1}, {300, 4}}},
           {.temperature = 0, .presence_penalty = 2, .logit_bias = favourites},
           {.top_k = 5, .frequency_penalty = 1, .logit_bias = favourites, .seed = 4}}) {
    const GenerationRequest request{
        .prompt = {5, 6, 100}, .max_tokens = 12, .sampling = options, .logprobs = kTinyVocabulary};
    requests[engine.add(request)] = request;
  }
  std::vector<float> first_logits;  // of token 0 in each row, before any penalty
  served.backend->observe([&](const ops::Op& op, const auto& run) {
    run();
    const auto* project = std::get_if<ops::Project>(&op);
    if (project != nullptr && project->out.cols == kTinyVocabulary)
      first_logits = served.backend->read_floats(project->out.slice_cols(0, 1));
  });
  std::map<RequestId, Ids> answers;
  std::map<RequestId, Random> draws;
  while (!engine.idle()) {
    first_logits.clear();
    size_t row = 0;
    for (const GenerationEvent& event : engine.step()) {
      const GenerationRequest& request = requests[event.request];
      const std::vector<TokenLogprob>& all = event.logprobs.at(0).top;
      const auto first =
          std::find_if(all.begin(), all.end(), [](const TokenLogprob& each) { return each.id == 0; });
      const float uniform = draws.try_emplace(event.request, request.sampling.seed).first->second.uniform();
      Ids& answer = answers[event.request];
      EXPECT_EQ(event.ids[0],
                choice_by_definition(request, answer, all, first_logits.at(row++) - first->logprob, uniform))
          << "request " << event.request << ", token " << answer.size();
      answer.push_back(event.ids[0]);
      double total = 0;
      for (const TokenLogprob& each : all) total += std::exp(each.logprob);
      EXPECT_NEAR(total, 1, 1e-5);
    }
  }
}

}  // namespace
}  // namespace temper
