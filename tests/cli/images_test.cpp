#include "cli/program.h"

namespace temper {
namespace {

TEST_F(Cli, PreviewListsImagesWithTheirSizesAndCaptions) {
  for (const char* name : {"pipeline", "photos"}) make_folders(folder.path() / name);
  folder.write("pipeline/model_index.json", "{}");
  fs::copy(fixture("images/progressive.jpg"), folder.path() / "photos/A.JPG");
  folder.write("photos/A.txt", "a slope\r\n");
  const std::string command = "preview pipeline photos --trigger sks --resolution 16 --repeats 2";
  EXPECT_EQ(temper(command).out, "--- photos/A.JPG: 16x16, 2 times\nsks a slope\n");
  EXPECT_EQ(temper(command + " --max-length 77").out, temper(command).out);  // as the page passes it
  const std::vector<Json> lines = lines_of(temper(command + " --flip-x --json").out);
  ASSERT_EQ(lines.size(), 2);
  EXPECT_EQ(lines[1], Json({{"file", "photos/A.JPG"},
                            {"width", 16},
                            {"height", 16},
                            {"flip_x", true},
                            {"flip_y", false},
                            {"repeats", 2},
                            {"caption", "sks a slope"}}));

  folder.write("photos/b.png", "");
  expect_failure(command, "photos/b.png: expected a PNG, JPEG or WebP image, found an empty file");
  EXPECT_EQ(temper(command + " --skip-bad-rows").status, 0);
  EXPECT_EQ(temper(command + " --columns text=a").status, 2);
  EXPECT_EQ(temper("preview model rows.jsonl --trigger sks").err,
            "error: --trigger is for image models, and model is none\n");
}

}  // namespace
}  // namespace temper
