#include <set>

#include "cli/program.h"

namespace temper {
namespace {

TEST_F(Cli, GenerateTakesItsSamplingFlagsAndStopStrings) {
  const auto generate = [&](const std::string& flags) {
    return temper("generate -p Hi -n 40 --seed 1 --json " + flags + " model").json();
  };
  const Json greedy = generate("--temperature 0");
  EXPECT_NE(generate("--temperature 2")["ids"], greedy["ids"]);
  EXPECT_EQ(generate("--temperature 2 --min-p 1")["ids"], greedy["ids"]);
  const auto different = [](const Json& reply) { return reply["ids"].get<std::set<int>>().size(); };
  EXPECT_GT(different(generate("--temperature 0 --repetition-penalty 100")), different(greedy));

  const std::string text = greedy["text"];
  const size_t cut = text.find_first_of("aeiou");
  ASSERT_NE(cut, std::string::npos);
  const Json stopped = generate("--temperature 0 --stop a --stop e --stop i --stop o --stop u");
  EXPECT_EQ(stopped["text"], text.substr(0, cut));
  EXPECT_EQ(stopped["finish_reason"], "stop");
  EXPECT_EQ(temper("generate model -p Hi --stop ''").status, 2);
}

TEST_F(Cli, BenchGenerateRunsSeveralStreamsAndGgufMixes) {
  Json config = Json::parse(read("model/config.json"));
  config["hidden_size"] = config["intermediate_size"] = 256;
  folder.write("wide.json", config.dump());
  const std::string bench = "bench generate wide.json --batch 3 --seq 16 -n 4 --warmup 0 --steps 1 --json";
  const Json plain = temper(bench).json();
  EXPECT_GT(plain.at("overall_tokens_per_s"), 0);
  EXPECT_LT(plain.at("overall_tokens_per_s"), plain.at("tokens_per_s"));
  EXPECT_LT(temper(bench + " --quantize q4_k_m").json().at("planned_gib"), plain.at("planned_gib"));
  EXPECT_THAT(temper("bench generate model --quantize q8_0").err, HasSubstr("is for a config.json"));
}

}  // namespace
}  // namespace temper
