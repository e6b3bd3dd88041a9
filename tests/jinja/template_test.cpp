#include "text/jinja/template.h"

#include "base/error.h"
#include "base/json.h"
#include "support/support.h"

namespace temper::jinja {
namespace {

const Json& reference() {
  static const Json json = read_json_object(fixture("jinja/cases.json"));
  return json;
}

Rendered render(std::string_view source, const Json& data = reference()["data"]) {
  return Template(source, "t").render({{"bos", "<s>"}}, data);
}

std::string refusal(std::string_view source) {
  return error_of([&] { render(source); });
}

// The output, with « and » around each of the data ranges.
std::string marked(std::string_view source) {
  Rendered rendered =
      render(source, parse_json(R"({"u": " a<s>é ", "d": {"k\"": ["v\n", 1]}, "e": ""})", "d"));
  for (auto range = rendered.data_ranges.rbegin(); range != rendered.data_ranges.rend(); ++range) {
    rendered.text.insert(range->end, "»").insert(range->begin, "«");
  }
  return rendered.text;
}

std::string repeat(std::string_view text, int count) {
  std::string result;
  for (int i = 0; i < count; ++i) result += text;
  return result;
}

// Runs `body` up to 10^10 times.
std::string endless(std::string_view start, std::string_view body) {
  return fmt::format(
      "{{% set ns = namespace(v={}) %}}{{% set r = range(100000) %}}"
      "{{% for i in r %}}{{% for j in r %}}{}{{% endfor %}}{{% endfor %}}",
      start, body);
}

TEST(Jinja, RendersAsTransformersDoes) {
  ASSERT_GT(reference()["cases"].size(), 100);
  for (const Json& entry : reference()["cases"]) {
    const std::string source = entry[0];
    SCOPED_TRACE(source);
    if (entry[1].is_null()) {
      EXPECT_THAT(refusal(source), ::testing::StartsWith("t:1: "));
    } else {
      EXPECT_NO_THROW(EXPECT_EQ(render(source).text, entry[1].get<std::string>()));
    }
  }
}

TEST(Jinja, ACopyOutlivesItsSourceAndKeepsNoState) {
  std::optional<Template> original(std::in_place, std::string("{{ t }}{% set t = a + '!' %}{{ t }}"), "t");
  const Template copy = *original;
  original.reset();
  EXPECT_EQ(copy.render({{"a", "1"}}, Json::object()).text, "1!");
  EXPECT_EQ(copy.render({{"a", "1"}}, {{"a", "2"}}).text, "2!");
}

TEST(JinjaDataRanges, CoverDataAndNothingElse) {
  EXPECT_EQ(marked("{{ u }}"), "« a<s>é »");
  EXPECT_EQ(marked("<s>{{ bos + u + '<s>' ~ u }}{{ u }}"), "<s><s>« a<s>é »<s>« a<s>é  a<s>é »");
  EXPECT_EQ(marked("a{{ e }}b{{ u | length }}"), "ab7");
  EXPECT_EQ(marked("{{ e }}"), "");
}

TEST(JinjaDataRanges, FollowStringOperations) {
  EXPECT_EQ(marked("{{ ('[' + u + ']')[:3] }}{{ ('[' + u + ']')[:-4:-1] }}"), "[« a»]« é»");
  EXPECT_EQ(marked("{{ u | trim }}|{{ u.rstrip(' é') }}|{{ u[1] * 2 }}"), "«a<s>é»|« a<s>»|«aa»");
  EXPECT_EQ(marked("{{ u.split('<s>') | join(bos) }}|{{ '-'.join(u.split()) }}"), "« a»<s>«é »|«a<s>é»");
  EXPECT_EQ(marked("{{ u.replace('a', bos) }}|{{ 'xyx' | replace('y', u[1]) }}"), "« »<s>«<s>é »|x«a»x");
  EXPECT_EQ(marked("{{ ('ß' + u) | upper }}|{{ ('<' + u) | e }}"), "SS« A<S>É »|&lt;« a&lt;s&gt;é »");
  EXPECT_EQ(marked("{{ '[{}]'.format(u) }}{{ '[%s]' % u }}"), "[« a<s>é »][« a<s>é »]");
  EXPECT_EQ(marked("{% for c in '[' + u[:2] %}{{ c }}.{% endfor %}"), "[.« ».«a».");
}

TEST(JinjaDataRanges, FollowPrintedStructures) {
  EXPECT_EQ(marked("{{ d | tojson }}"), R"({"«k\"»": ["«v\n»", 1]})");
  EXPECT_EQ(marked("{{ [bos, u] | tojson(ensure_ascii=true) }}"), R"(["<s>", "« a<s>\u00e9 »"])");
  EXPECT_EQ(marked("{{ d }}"), R"({'«k"»': ['«v\n»', 1]})");
}

TEST(JinjaDataRanges, FollowMacrosAndBlocks) {
  EXPECT_EQ(marked("{% macro f(a) %}<s>{{ a }}{% endmacro %}{{ f(u) | trim }}"), "<s>« a<s>é»");
  EXPECT_EQ(marked("{% set t %}<s>{{ u }}{% endset %}{{ t[1:] }}"), "s>« a<s>é »");
  EXPECT_EQ(marked("{% filter trim %}{{ u }}<s> {% endfilter %}"), "«a<s>é »<s>");
}

TEST(JinjaErrors, NameTheLine) {
  EXPECT_EQ(refusal("a\r\n{# \n #}\n{{ 1 + }}"), "t:4: expected an expression, found '}}'");
  EXPECT_EQ(refusal("\n{% for m in n %}\n\n"), "t:2: the block has no 'endfor'");
  EXPECT_EQ(refusal("{% if x %}\n{% endfor %}"), "t:2: expected 'endif', found 'endfor'");
  EXPECT_EQ(refusal("\n\n{{ x\n\n"), "t:3: the tag has no closing '}}'");
  EXPECT_EQ(refusal("a\n\xff"), "t:2: the template is not valid UTF-8");
  EXPECT_EQ(refusal("{{ 'a\nb'\n + d.nope }}"), "t:3: cannot apply '+' to a string and the undefined 'nope'");
  EXPECT_EQ(refusal("{% macro f() %}\n{{ a.b }}{% endmacro %}\n{{ f() }}"),
            "t:2: cannot read 'b' of the undefined 'a'");
}

TEST(JinjaErrors, GiveTheTemplatesOwnMessageOnOneLine) {
  EXPECT_EQ(refusal("\n{{ raise_exception('Roles {}\\nalternate: ' ~ x) }}"), "t:2: Roles {} alternate: 5");
  EXPECT_EQ(refusal("{{ raise_exception('é' * 9999) }}"), "t:1: " + repeat("é", 500) + "...");
}

TEST(JinjaErrors, NameWhatIsNotSupported) {
  const std::pair<const char*, const char*> cases[] = {
      {"{% include 'a' %}", "'include'"},
      {"{% call f() %}{% endcall %}", "'call'"},
      {"{% for a in n recursive %}{% endfor %}", "'recursive'"},
      {"{% macro f() %}{{ kwargs }}{% endmacro %}", "'kwargs'"},

      {"{{ s | wordwrap }}", "'wordwrap'"},
      {"{{ n | map('wordwrap') }}", "'wordwrap'"},
      {"{{ s is escaped }}", "'escaped'"},
      {"{{ s.zfill(9) }}", "'zfill'"},
      {"{{ joiner() }}", "'joiner'"},
      {"{{ '{:>3}'.format(1) }}", "'{:>3}'"},
      {"{{ '%x' % 1 }}", "'%x'"},
      {"{{ d.items }}", "'items'"},
      {"{{ 9223372036854775807 + 1 }}", "64 bits"},
      {"{{ (-9223372036854775807 - 1) // -1 }}", "64 bits"},
      {"{{ 3 ** 64 }}", "64 bits"},
      {"{{ 1e30 | int }}", "64 bits"},
  };
  for (const auto& [source, name] : cases) {
    EXPECT_THAT(refusal(source), AllOf(HasSubstr(name), HasSubstr("not supported")));
  }
  EXPECT_THAT(refusal("{{ n.append(1) }}"), HasSubstr("'append', which templates may not use"));
}

TEST(JinjaLimits, BoundTheSource) {
  EXPECT_THAT(refusal(std::string(kMiB + 1, 'a')), HasSubstr("larger than 1 MiB"));
  for (const char* opening : {"(", "[", "-", "not ", "a[", "f(", "1 if 1 else "}) {
    EXPECT_THAT(refusal("{{ " + repeat(opening, 10000) + " }}"), HasSubstr("100 levels"));
  }
  EXPECT_THAT(refusal(repeat("{% if x %}", 10000)), HasSubstr("100 levels"));
  EXPECT_THAT(refusal("{{ 1" + repeat("+1", 100000) + " }}"), HasSubstr("300 levels"));
}

TEST(JinjaLimits, BoundRecursion) {
  EXPECT_THAT(refusal("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"), HasSubstr("300 levels"));
  EXPECT_THAT(refusal("{% set ns = namespace() %}{% set ns.v = ns %}{{ ns }}"), HasSubstr("300 levels"));
  const std::string deep =
      "{% set ns = namespace(v=[]) %}{% for i in range(100000) %}{% set ns.v = [ns.v] %}{% endfor %}";
  for (const char* use : {"{{ ns.v }}", "{{ ns.v | tojson }}", "{{ ns.v == ns.v[0] }}"}) {
    EXPECT_THAT(refusal(deep + use), HasSubstr("300 levels"));
  }
}

TEST(JinjaLimits, StopEndlessTemplates) {
  EXPECT_THAT(refusal(endless("0", "")), HasSubstr("50000000 steps"));
  EXPECT_THAT(refusal(endless("'a' * 1000000", "{{ ns.v.find('a' * 500000 + 'b') }}")), HasSubstr("steps"));
  EXPECT_THAT(refusal(endless("'a'", "{% set ns.v = ns.v + ns.v %}")), HasSubstr("longer than 16 MiB"));
  EXPECT_THAT(refusal(endless("[1]", "{% set ns.v = ns.v + ns.v %}")), HasSubstr("1000000 items"));
  EXPECT_THAT(refusal(endless("'a' * 1000000", "{% set t = 'b' + ns.v %}")), HasSubstr("256 MiB"));
  EXPECT_THAT(refusal("{{ 'ab' * 9223372036854775807 }}"), HasSubstr("16 MiB"));
}

TEST(JinjaLimits, LeaveRoomToAccumulateALongConversation) {
  const Json data = {{"texts", std::vector<std::string>(5000, std::string(1000, 'a'))}};
  const Rendered rendered = render(
      "{% set ns = namespace(text='', seen=[]) %}{% for t in texts %}{% set ns.text = ns.text + '<s>' + t %}"
      "{% set ns.seen = ns.seen + [t] %}{% endfor %}{{ ns.text }}{{ ns.seen | length }}",
      data);
  EXPECT_EQ(rendered.text.size(), 5000 * 1003 + 4);
  EXPECT_EQ(rendered.data_ranges.size(), 5000);
}

#if __has_include(<rapidcheck.h>)
std::string any_text(const std::vector<std::string>& pieces) {
  std::string text;
  for (const std::string& piece : *rc::gen::container<std::vector<std::string>>(rc::gen::elementOf(pieces))) {
    text += piece;
  }
  return text;
}

TEST(JinjaProperties, PlainTextRendersAsItself) {
  EXPECT_TRUE(rc::check([] {
    const std::string text = any_text({"a", " ", "\n", "\t", "{ ", "}", "%", "#", "-", "é", "🙂", "\\", "'"});
    const Rendered rendered = render(text + "\n");
    RC_ASSERT(rendered.text == text);
    RC_ASSERT(rendered.data_ranges.empty());
  }));
}

TEST(JinjaProperties, DataIsNeverInterpreted) {
  EXPECT_TRUE(rc::check([] {
    const std::string text = "." + any_text({"{{ 1 }}", "{%", "\r\n", "\xff", "\x80", "é", {'\0'}, " "});
    const Rendered rendered = render("[{{ u[:2] + u[2:] }}]", {{"u", text}});
    RC_ASSERT(rendered.text == "[" + text + "]");
    RC_ASSERT((rendered.data_ranges == std::vector<Range>{{1, 1 + text.size()}}));
  }));
}

std::string mutated_case() {
  const auto below = [](size_t limit) { return *rc::gen::resize(100, rc::gen::inRange<size_t>(0, limit)); };
  const Json& cases = reference()["cases"];
  std::string source = cases[below(cases.size())][0];
  const std::string donor = cases[below(cases.size())][0];
  const size_t at = below(source.size() + 1);
  const size_t removed = below(6);
  const size_t from = below(donor.size() + 1);
  return source.replace(at, removed, donor.substr(from, below(12)));
}

TEST(JinjaProperties, MutatedTemplatesRenderOrAreRefused) {
  EXPECT_TRUE(rc::check([] {
    for (int i = 0; i < 30; ++i) {
      try {
        const Rendered rendered = render(mutated_case());
        size_t earliest = 0;
        for (const Range range : rendered.data_ranges) {
          RC_ASSERT(earliest <= range.begin && range.begin < range.end && range.end <= rendered.text.size());
          earliest = range.end + 1;
        }
      } catch (const Error& error) {
        const std::string message = error.what();
        RC_ASSERT(message.starts_with("t:") && message.find('\n') == std::string::npos);
      }
    }
  }));
}
#endif

}  // namespace
}  // namespace temper::jinja
