#include "compilers/listing.h"

#include <algorithm>
#include <map>
#include <sstream>

namespace temper {
namespace {

struct Block {
  std::vector<std::string> instructions;
  std::vector<std::string> targets;
  bool falls_through = true;
};

struct Graph {
  std::vector<Block> blocks{1};
  std::map<std::string, size_t> labels;

  // Which blocks can come after this one.
  std::vector<bool> reached_from(size_t start) const {
    std::vector<bool> reached(blocks.size());
    for (std::vector<size_t> open{start}; !open.empty();) {
      const size_t from = open.back();
      open.pop_back();
      const auto visit = [&](size_t to) {
        if (to >= blocks.size() || reached[to]) return;
        reached[to] = true;
        open.push_back(to);
      };
      for (const std::string& target : blocks[from].targets) visit(labels.at(target));
      if (blocks[from].falls_through) visit(from + 1);
    }
    return reached;
  }
};

Graph graph_of(const std::string& text) {
  static const std::regex label(R"((?:[0-9a-f]+ <)?([\w.]+)>?:\s*)");
  static const std::regex target(R"((?:label %|^s_c?branch\w* )([\w.]+))");
  static const std::regex leaves(R"(^(br|switch|ret|unreachable|s_branch|s_endpgm)\b)");
  Graph graph;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    line.resize(std::min({line.size(), line.find(';'), line.find("//")}));
    const size_t start = line.find_first_not_of(" \t");
    if (start == std::string::npos) continue;
    if (std::smatch name; start == 0 && std::regex_match(line, name, label)) {
      graph.labels[name[1]] = graph.blocks.size();
      graph.blocks.emplace_back();
    }
    if (start == 0 || line[start] == '.') continue;
    line.erase(0, start);
    Block& block = graph.blocks.back();
    block.instructions.push_back(line);
    if (line.find("label %") != std::string::npos || line.find("branch") != std::string::npos) {
      for (std::sregex_iterator each(line.begin(), line.end(), target), end; each != end; ++each)
        block.targets.push_back((*each)[1]);
    }
    if (std::regex_search(line, leaves, std::regex_constants::match_continuous)) block.falls_through = false;
    if (line.starts_with("s_cbranch")) graph.blocks.emplace_back();
  }
  return graph;
}

}  // namespace

int Loop::count(const std::regex& pattern) const {
  return static_cast<int>(std::ranges::count_if(
      instructions, [&](const std::string& line) { return std::regex_search(line, pattern); }));
}

int64_t Listing::field(const std::string& key) const {
  const size_t at = text.find("." + key + ":");
  return at == std::string::npos ? -1 : std::stoll(text.substr(at + key.size() + 2, 40));
}

std::vector<Loop> Listing::loops() const {
  const Graph graph = graph_of(text);
  const size_t count = graph.blocks.size();
  std::vector<std::vector<bool>> reached(count);
  for (size_t i = 0; i < count; ++i) reached[i] = graph.reached_from(i);
  std::vector<Loop> loops;
  std::vector<bool> taken(count);
  for (size_t first = 0; first < count; ++first) {
    if (taken[first] || !reached[first][first]) continue;
    Loop& loop = loops.emplace_back();
    for (size_t i = first; i < count; ++i) {
      if (!reached[first][i] || !reached[i][first]) continue;
      taken[i] = true;
      std::ranges::copy(graph.blocks[i].instructions, std::back_inserter(loop.instructions));
    }
  }
  return loops;
}

int issued_instructions(const Loop& loop) {
  static const std::regex free(
      R"(= (phi|bitcast|freeze|trunc|zext|sext|insertelement|extractelement|shufflevector) |^br label|llvm\.(lifetime|assume))"
      R"(|= getelementptr [^,]+, ptr[^,]+(, i\d+ -?\d+)+$)");
  static const std::regex once(R"(= load |^store |__simdgroup_product|__matmul2d)");
  static const std::regex vector(R"(<(\d+) x )");
  int issued = 0;
  for (const std::string& line : loop.instructions) {
    if (std::regex_search(line, free)) continue;
    std::smatch width;
    issued +=
        !std::regex_search(line, once) && std::regex_search(line, width, vector) ? std::stoi(width[1]) : 1;
  }
  return issued;
}

}  // namespace temper
