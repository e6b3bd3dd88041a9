#include "support/support.h"

#include <cstdlib>

#include "base/error.h"

namespace temper {
namespace {

void set_environment(const char* name, const std::optional<std::string>& value) {
  if (value) {
    setenv(name, value->c_str(), 1);
  } else {
    unsetenv(name);
  }
}

}  // namespace

Path fixture(std::string_view name) {
  return Path(environment("TEMPER_FIXTURES").value_or(TEMPER_FIXTURES)) / name;
}

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    EXPECT_THAT(error.what(), ::testing::Not(HasSubstr("\n")));
    return error.what();
  }
  ADD_FAILURE() << "expected an Error";
  return "";
}

TemporaryFolder::TemporaryFolder() {
  std::string name = std::filesystem::temp_directory_path() / "temper-test-XXXXXX";
  TEMPER_ASSERT(mkdtemp(name.data()) != nullptr);
  path_ = name;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

Path TemporaryFolder::write(std::string_view name, std::string_view bytes) const {
  Path path = path_ / name;
  make_folders(path.parent_path());
  write_file(path, bytes);
  return path;
}

ScopedEnvironment::ScopedEnvironment(const char* name, const std::optional<std::string>& value)
    : name_(name), before_(environment(name)) {
  set_environment(name, value);
}

ScopedEnvironment::~ScopedEnvironment() { set_environment(name_, before_); }

}  // namespace temper

int main(int argc, char** argv) {
  setenv("RC_PARAMS", "seed=1", 0);  // property tests repeat, unless RC_PARAMS asks for other cases
  ::testing::InitGoogleMock(&argc, argv);
  return RUN_ALL_TESTS();
}
