#include "data/images/image_folder.h"

#include <set>

#include "base/error.h"
#include "base/integers.h"
#include "support/support.h"

namespace temper {
namespace {

using ::testing::Not;

class ImageFolder : public ::testing::Test {
 protected:
  void write(const std::string& name, std::string_view bytes) const {
    make_folders((folder_.path() / name).parent_path());
    folder_.write(name, bytes);
  }

  // Its red grows to the right, and its green downwards.
  void draw(const std::string& name, Size size = {32, 32}) const {
    Image image{size, {}};
    for (int64_t i = 0; i < size.area(); ++i)
      image.rgb.insert(image.rgb.end(),
                       {static_cast<uint8_t>(i % size.width), static_cast<uint8_t>(i / size.width), 0});
    make_folders((folder_.path() / name).parent_path());
    write_png(folder_.path() / name, image);
  }

  std::vector<ImageItem> list() {
    std::vector<ImageItem> items;
    error_.clear();
    ::testing::internal::CaptureStderr();
    try {
      items = list_images({set_}, options_);
    } catch (const Error& error) {
      error_ = error.what();
    }
    said_ = ::testing::internal::GetCapturedStderr();
    return items;
  }

  // "file=caption"
  std::vector<std::string> captions() {
    std::vector<std::string> found;
    for (const ImageItem& item : list())
      found.push_back(item.file.lexically_relative(folder_.path()).string() + "=" + item.caption);
    return found;
  }

  TemporaryFolder folder_;
  ImageSet set_{.folder = folder_.path(), .resolutions = {32}};
  ImageListing options_;
  std::string said_;
  std::string error_;
};

TEST_F(ImageFolder, FindsCaptionsAsPeopleSaveThem) {
  for (const char* name : {"b.JPG", "a.png", "c.v2.webp", "more/D.jpeg", "e.jpg"}) draw(name);
  write("a.txt", "\xEF\xBB\xBF one, café \r\ntwo\r\n\r\n");
  write("b.TXT", "upper");
  write("c.v2.txt", "dots\rmac");
  write("more/d.txt", "below\n");
  write("e.jpg.txt", "both");
  EXPECT_THAT(captions(), ElementsAre("a.png=one, café\ntwo", "b.JPG=upper", "c.v2.webp=dots\nmac",
                                      "e.jpg=both", "more/D.jpeg=below"));
  EXPECT_EQ(said_, "Data: 5 images, 5 examples in an epoch, in 1 size: 32x32 (5)\n");
}

TEST_F(ImageFolder, NamesWhatItLeavesOutButForLitter) {
  for (const char* name : {"a.png", ".cache/x.png", "_controls/a.png", "run/samples/1.png"}) draw(name);
  for (const char* name : {"a.caption", ".DS_Store", "._a.png", "Thumbs.db", "__MACOSX/x.png",
                           "run/metrics.jsonl", "IMG_1.HEIC", "IMG_1.caption", "gone.caption", "clip.mp4"})
    write(name, "x");
  set_.caption_extension = ".caption";
  write("a.CR2", "the camera's own copy");
  list();
  EXPECT_THAT(error_, AllOf(HasSubstr("1 of 2 images"), HasSubstr("IMG_1.HEIC: convert"),
                            HasSubstr("--skip-bad-rows")));
  options_.skip_bad = true;
  EXPECT_THAT(captions(), ElementsAre("a.png=x"));
  EXPECT_THAT(said_, AllOf(HasSubstr("IMG_1.HEIC"), HasSubstr("without an image (1): gone.caption\n"),
                           HasSubstr("nor captions (1): clip.mp4\n")));
}

TEST_F(ImageFolder, ATriggerCountsOnlyAsWholeWords) {
  draw("a.png");
  const auto trained = [&](const std::string& caption) {
    write("a.txt", caption);
    return list().at(0).caption;
  };
  options_.trigger = "sks";
  for (const std::string caption : {"two desks", "sks2", "my_sks", "ésks", "sksé", "SKS"})
    EXPECT_EQ(trained(caption), "sks " + caption);
  for (const std::string caption : {"sks", "desks, sks.", "(sks)", "sks's dog", "“sks”", "一只sks狗"})
    EXPECT_EQ(trained(caption), caption);
  EXPECT_EQ(trained("two [trigger]es"), "two skses");
  options_.trigger = "<s.k>";
  EXPECT_EQ(trained("a<s.k>b"), "a<s.k>b");
  options_.trigger = "ohwx man";
  EXPECT_EQ(trained("ohwx mantle"), "ohwx man ohwx mantle");
}

TEST_F(ImageFolder, CaptionsComeFromMetadataFiles) {
  for (const char* name : {"a.png", "b.png", "c.png", "more/d.png", "more/e.png"}) draw(name);
  write("metadata.jsonl", R"({"file_name": "a.png", "text": " first ", "tags": "t"}
{"file_name": "./b.png", "text": "loses", "tags": "u"}
{"file_name": "more\\d.png", "text": ["below"], "tags": "v"}
{"file_name": "gone.png", "text": "x", "tags": "w"})");
  write("more/metadata.csv", "file_name,caption,tags\ne.png,\"one, two\",y\n");
  write("b.txt", "beside");
  write("c.caption", "Kohya's");
  EXPECT_THAT(captions(), ElementsAre("a.png=first", "b.png=beside", "c.png=Kohya's", "more/d.png=below",
                                      "more/e.png=one, two"));
  EXPECT_THAT(said_, HasSubstr("without an image (1): gone.png"));
  set_.caption_column = "tags";
  EXPECT_THAT(captions(), ElementsAre("a.png=t", "b.png=u", "c.png=Kohya's", "more/d.png=v", "more/e.png=y"));
}

TEST_F(ImageFolder, MetadataThatIsUnclearIsRefusedEvenWithATrigger) {
  draw("a.png");
  options_.trigger = "sks";
  for (const auto& [rows, message] :
       {std::pair{R"({"file_name": "a.png", "about": "x"})", "metadata.jsonl:1: expected the column"},
        {R"({"file_name": "a.png", "text": "x", "prompt": "y"})", "--caption-column"},
        {R"({"file_name": "a.png", "text": ["x", "y"]})", "found a list"},
        {R"({"text": "x"})", "file_name"},
        {R"({"file_name": "elsewhere/a.png", "text": "x"})", "none of its rows"},
        {"{\"file_name\": \"a.png\", \"text\": \"x\"}\n{\"file_name\": \"a.png\", \"text\": \"y\"}",
         "metadata.jsonl:2: "}}) {
    write("metadata.jsonl", rows);
    list();
    EXPECT_THAT(error_, HasSubstr(message)) << rows;
  }
}

#if __has_include(<rapidcheck.h>)
TEST_F(ImageFolder, AnyMetadataGivesACaptionOrAnError) {
  draw("a.png");
  EXPECT_TRUE(rc::check([&] {
    const auto field = rc::gen::pair(rc::gen::element<std::string>("file_name", "text", "Caption", "x"),
                                     rc::gen::element<std::string>("\"a.png\"", "\"\"", "\"../\"", "null",
                                                                   "1", "[]", "[\"a\"]", "{}", "\""));
    std::string row = R"({"id": 1)";
    for (const auto& [key, value] :
         *rc::gen::resize(4, rc::gen::container<std::vector<std::pair<std::string, std::string>>>(field)))
      row += ", \"" + key + "\": " + value;
    write("metadata.jsonl", row + "}\n");
    const std::vector<ImageItem> items = list();
    RC_ASSERT(!(items.empty() ? error_ : items[0].caption).empty());
  }));
}
#endif

TEST_F(ImageFolder, KohyasFoldersGiveRepeatsAndCaptions) {
  for (const char* name : {"img/10_sks dog/a.png", "img/10_sks dog/b.png", "img/2_my_cat/deep/c.png",
                           "img/2024_trip/d.png", "img/01_beach/e.png", "reg/1_dog/f.png"})
    draw(name);
  for (const char* name : {"img/10_sks dog/b.txt", "img/2024_trip/d.txt", "img/01_beach/e.txt"})
    write(name, "own");
  set_.repeats = 3;
  const auto outline = [&] {
    std::vector<std::string> lines;
    for (const ImageItem& item : list())
      lines.push_back(fmt::format("{} {} {}", item.file.stem().string(), item.repeats, item.caption));
    return lines;
  };
  EXPECT_THAT(outline(), ElementsAre("e 3 own", "a 30 sks dog", "b 30 own", "d 3 own", "c 6 my_cat"));
  EXPECT_THAT(said_,
              AllOf(HasSubstr("10_sks dog gives its images 10 repeats"), HasSubstr("reg is not trained on")));
  set_.folder /= "img/10_sks dog/";
  EXPECT_THAT(outline(), ElementsAre("a 30 sks dog", "b 30 own"));
  set_.default_caption = "given";
  EXPECT_THAT(outline(), ElementsAre("a 30 given", "b 30 own"));
  set_.folder_names = false;
  EXPECT_THAT(outline(), ElementsAre("a 3 given", "b 3 own"));
}

TEST_F(ImageFolder, ATestSplitIsNotTrainedOn) {
  for (const char* name : {"train/a.png", "test/b.png", "validation/c.png"}) draw(name);
  options_.trigger = "sks";
  EXPECT_THAT(captions(), ElementsAre("train/a.png=sks"));
  options_.rules = 1;
  EXPECT_EQ(list().size(), 3);
}

TEST_F(ImageFolder, ListsEveryBadFileAtOnceOrSkipsThem) {
  for (const char* name : {"good.png", "missing.png", "empty.png", "utf16.png", "latin.png", "long.png"})
    draw(name);
  draw("tiny.png", {8, 100});
  write("cut.png", read_file(folder_.path() / "good.png", kMiB).substr(0, 70));
  for (const char* name : {"good.txt", "cut.txt", "tiny.txt"}) write(name, "x");
  write("empty.txt", " \r\n");
  write("utf16.txt", std::string_view("\xFF\xFEx\0", 4));
  write("latin.txt", "a\ncaf\xE9");
  write("long.txt", std::string(65 * kKiB, 'x'));
  const auto names_all =
      AllOf(HasSubstr("missing.png: its caption missing.txt is missing"), HasSubstr("empty.txt is empty"),
            HasSubstr("utf16.txt: expected UTF-8 text, found UTF-16"),
            HasSubstr("latin.txt:2: expected UTF-8"), HasSubstr("long.txt: the caption is longer"),
            HasSubstr("tiny.png: 8 x 100"), HasSubstr("cut.png: a damaged PNG"));
  list();
  EXPECT_THAT(error_, HasSubstr("7 of 8 images cannot be used"));
  EXPECT_THAT(said_, names_all);
  options_.skip_bad = true;
  EXPECT_THAT(captions(), ElementsAre("good.png=x"));
  EXPECT_THAT(said_, AllOf(names_all, HasSubstr("1 image (7 skipped)")));
  std::filesystem::remove(folder_.path() / "good.txt");
  list();
  EXPECT_THAT(error_, HasSubstr("8 of 8"));
}

TEST_F(ImageFolder, RefusesWhatIsNoFolderOfImages) {
  write("a.txt", "x");
  for (const auto& [name, message] :
       {std::pair("", "has no .png"), {"a.txt", "found a file"}, {"absent", "cannot list"}}) {
    set_.folder = folder_.path() / name;
    list();
    EXPECT_THAT(error_, HasSubstr(message));
  }
}

TEST_F(ImageFolder, PutsTheTriggerWordIn) {
  for (const char* name : {"a.png", "b.png", "c.png", "d.png"}) draw(name);
  write("a.txt", "a dog");
  write("b.txt", "[trigger] and [name]'s dog");
  write("c.txt", "a dog of sks");
  options_.trigger = "sks";
  EXPECT_THAT(captions(),
              ElementsAre("a.png=sks a dog", "b.png=sks and sks's dog", "c.png=a dog of sks", "d.png=sks"));
  EXPECT_THAT(said_, HasSubstr("no caption, so trained with \"sks\" (1): d.png"));
  EXPECT_EQ(list().front().dropped_caption, "sks");
  set_.trigger = "own";
  EXPECT_EQ(captions()[1], "b.png=sks own and own's dog");
  set_.trigger = options_.trigger = "";
  set_.default_caption = "[trigger] a photo";
  EXPECT_EQ(captions().back(), "d.png=a photo");
  EXPECT_EQ(list().front().dropped_caption, "");
  EXPECT_EQ(fill_in_trigger("[trigger]", "[trigger][trigger]"), "[trigger][trigger]");
}

TEST_F(ImageFolder, GivesEachSizeAndMirrorImageOnce) {
  draw("a.png", {64, 64});
  write("a.txt", "x");
  set_.resolutions = {32, 64, 128};
  set_.repeats = 3;
  set_.flip_x = set_.flip_y = true;
  const std::vector<ImageItem> items = list();
  ASSERT_EQ(items.size(), 8);
  EXPECT_THAT(
      said_, AllOf(HasSubstr("smaller than 128 x 128"), HasSubstr("36 examples"), Not(HasSubstr("cropped"))));
  EXPECT_EQ(read_item(items[0]).size, (Size{32, 32}));
  EXPECT_EQ(items[0].repeats, 3);
  std::set<std::pair<int, int>> corners;
  for (size_t i = 4; i < 8; ++i) {
    EXPECT_EQ(items[i].repeats, 6);
    const Image image = read_item(items[i]);
    EXPECT_EQ(image.rgb[0], items[i].flip_x ? 63 : 0);
    corners.emplace(image.rgb[0], image.rgb[1]);
  }
  EXPECT_EQ(corners.size(), 4);
}

TEST(Buckets, OfCommonPhotos) {
  EXPECT_EQ(bucket_for({4032, 3024}, 1024, 16), (Size{1152, 896}));
  EXPECT_EQ(bucket_for({4000, 6000}, 1024, 16), (Size{832, 1216}));
  EXPECT_EQ(bucket_for({1920, 1080}, 1024, 16), (Size{1344, 768}));
  EXPECT_EQ(bucket_for({1920, 1080}, 512, 16), (Size{672, 384}));
  EXPECT_EQ(bucket_for({1024, 1024}, 1024, 16), (Size{1024, 1024}));
  EXPECT_EQ(bucket_for({900, 600}, 1024, 16), (Size{896, 576}));
  EXPECT_EQ(bucket_for({9000, 1000}, 1024, 16), (Size{2048, 512}));
  EXPECT_EQ(bucket_for({100, 100}, 32, 16), (Size{32, 32}));
  EXPECT_EQ(bucket_for({160, 100}, 64, 16), (Size{80, 48}));
}

TEST(Buckets, AreFewAndCropLittle) {
  for (const auto& [resolution, shapes] : {std::pair(512, 9), {768, 7}, {1024, 9}}) {
    std::set<Size> sizes;
    for (int64_t width = 3000; width <= 12000; width += 7) {
      const Size bucket = bucket_for({width, 3000}, resolution, 16);
      sizes.insert(bucket);
      EXPECT_LT(cropped_share({width, 3000}, bucket), 0.16) << width;
    }
    EXPECT_EQ(sizes.size(), shapes);
  }
}

#if __has_include(<rapidcheck.h>)
TEST(Buckets, NeverEnlargeOrExceedTheResolution) {
  EXPECT_TRUE(rc::check([] {
    const int64_t multiple = *rc::gen::element(2, 4, 16, 32);
    const auto side = rc::gen::inRange<int64_t>(multiple, 3000);
    const Size image{*side, *side};
    const int64_t resolution = *side;
    const Size bucket = bucket_for(image, resolution, multiple);
    RC_ASSERT(bucket.area() > 0 && bucket.area() <= resolution * resolution);
    RC_ASSERT(bucket.width <= image.width && bucket.height <= image.height);
    RC_ASSERT(bucket.width % multiple == 0 && bucket.height % multiple == 0);
  }));
}
#endif

}  // namespace
}  // namespace temper
