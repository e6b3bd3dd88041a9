#include <numeric>

#include "base/error.h"
#include "base/json.h"
#include "support/support.h"
#include "text/jinja/template.h"

namespace temper::jinja {
namespace {

const Json kItems = {"a", "b", "c", "d", "e", "f", "g", "h"};

// How many of the prefixes were shared, having checked each against a render of its own.
int shared_prefixes(const std::string& source) {
  const Template parsed(source, "t");
  std::vector<size_t> lengths(kItems.size());
  std::iota(lengths.begin(), lengths.end(), 1);
  const RenderedPrefixes all = parsed.render_prefixes({}, {{"items", kItems}}, "items", lengths);
  int shared = 0;
  for (size_t i = 0; i < lengths.size(); ++i) {
    if (!all.prefixes[i]) continue;
    const Json first = Json::array_t(kItems.begin(), kItems.begin() + static_cast<int64_t>(lengths[i]));
    EXPECT_EQ(all.start.substr(0, all.prefixes[i]->shared) + all.prefixes[i]->rest.text,
              parsed.render({}, {{"items", first}}).text)
        << source << " with " << lengths[i];
    ++shared;
  }
  return shared;
}

TEST(JinjaPrefixes, AreSharedWhileTheTemplateLooksOnlyNearby) {
  for (const char* source : {
           "{% for x in items %}{{ x }}{{ '.' if loop.last else ',' }}{% endfor %}{{ items[-1] }}{{ items | "
           "length }}",
           "{% for x in items %}{{ loop.last or items[loop.index] }}{{ loop.changed(x) }}{% endfor %}",
           "{% if items and items[0] == 'a' %}{% set items = items[1:] %}{% endif %}{% for x in items %}{{ x "
           "}}{% else %}-{% endfor %}",
           "{% set ns = namespace(n=0) %}{% if true %}{% for x in items %}{% set ns.n = ns.n + 1 %}{{ ns.n "
           "}}{% endfor %}"
           "{% set ns.n = 0 %}{% set ns.more = 1 %}{% endif %}{{ ns.n }}",
           "{% set g = 'xy' | map('upper') %}{% for x in items %}{{ v }}{% endfor %}{% set v = 1 %}{{ g | "
           "list }}",
           "{% if items | length != 0 %}{% for x in items %}{{ loop.index < items | length }}{% endfor %}{% "
           "endif %}",
       })
    EXPECT_EQ(shared_prefixes(source), 8) << source;
}

TEST(JinjaPrefixes, AreNotSharedOnceTheTemplateHasLookedPastThem) {
  EXPECT_EQ(shared_prefixes("{{ items[5] }}{% for x in items %}{{ x }}{% endfor %}"), 3);
  EXPECT_EQ(shared_prefixes("{{ items | length > 4 }}{% for x in items %}{{ x }}{% endfor %}"), 4);
  EXPECT_EQ(shared_prefixes("{% for x in items %}{{ loop.length }}{% endfor %}"), 1);
  for (const char* start :
       {"{{ items[-1] }}", "{{ items | length }}", "{{ 'h' in items }}", "{% for x in items %}{% endfor %}"})
    EXPECT_EQ(shared_prefixes(start + std::string("{% for x in items %}{{ x }}{% endfor %}")), 0) << start;
}

#if __has_include(<rapidcheck.h>)
TEST(JinjaPrefixes, AnyTemplateGivesWhatItsOwnRendersGive) {
  const std::vector<std::string> anywhere = {"{{ items[2] }}",
                                             "{{ items[-1] }}",
                                             "{{ 3 < items | length }}",
                                             "{{ items | length == 5 }}",
                                             "{{ (items or 1)[0] }}",
                                             "{% set items = items[1:] %}",
                                             "{% set other = items[2:] %}",
                                             "{{ other[0] if other }}",
                                             "{% set ns.n = ns.n + 1 %}",
                                             "{{ ns.n }}",
                                             "{% set ns.text = ns.text ~ ns.n %}",
                                             "{{ ns.text }}",
                                             "{% set ns.list = ns.list + [ns.n] %}",
                                             "{{ ns.list }}",
                                             "{{ show() }}",
                                             "{{ g | first }}",
                                             "{% set v = ns.n %}",
                                             "{{ v }}",
                                             "{{ items[ns.n] }}",
                                             "{% set ns.kept = items %}",
                                             "{{ ns.kept }}"};
  const std::vector<std::string> inside = {"{{ x }}",
                                           "{{ loop.last }}",
                                           "{{ loop.nextitem }}",
                                           "{{ loop.previtem }}",
                                           "{{ loop.revindex }}",
                                           "{{ items[loop.index + 1] }}",
                                           "{% if x == 'e' %}{% break %}{% endif %}",
                                           "{% if x < 'c' %}{% continue %}{% endif %}",
                                           "{% if loop.last %}{% set ns.n = 7 %}{% endif %}",
                                           "{{ loop.changed(ns.n) }}"};
  EXPECT_TRUE(rc::check([&] {
    const auto some = [](const std::vector<std::string>& parts) {
      std::string text;
      for (int n = *rc::gen::resize(100, rc::gen::inRange(0, 3)); n > 0; --n)
        text += *rc::gen::elementOf(parts);
      return text;
    };
    for (int i = 0; i < 10; ++i) {
      std::string source =
          "{% set ns = namespace(n=0, text='', list=[]) %}{% set g = range(99) | select %}"
          "{% macro show() %}{{ items[1] }}{{ v }}{% endmacro %}";
      source += some(anywhere) + "{% if true %}{% for x in items %}";
      source += some(inside);
      source += some(anywhere) + "{% else %}-{% endfor %}";
      source += some(anywhere) + "{% endif %}";
      shared_prefixes(source + some(anywhere));
    }
    RC_ASSERT(!::testing::Test::HasFailure());
  }));
}
#endif

}  // namespace
}  // namespace temper::jinja
