#include "data/files/data_files.h"

#include <array>

#include "data/load_dataset.h"

namespace temper {
namespace {

TEST_F(LoadDataset, AMissingFileOrAnEmptyFolderIsNamed) {
  EXPECT_THAT(error_of([&] { load_dataset(folder_.path() / "none", codec_, {}); }),
              HasSubstr("none: cannot open"));
  EXPECT_THAT(error_of([&] { load_dataset(folder_.path(), codec_, {}); }), HasSubstr("the folder has no"));
}

// Of a folder with these files: "TRAINED | VALIDATION | TEST".
std::string splits_of(const std::vector<std::string>& names, bool held_out = false) {
  const TemporaryFolder folder;
  for (const std::string& name : names) {
    make_folders((folder.path() / name).parent_path());
    folder.write(name, name.starts_with("table") ? "prompt\tcompletion\na\tb" : "Words.");
  }
  const DataFiles found = find_data_files(folder.path(), held_out);
  std::string text;
  for (const std::vector<Path>* files : {&found.train, &found.valid, &found.test}) {
    if (files != &found.train) text += "| ";
    for (const Path& file : *files) text += file.lexically_relative(folder.path()).string() + " ";
  }
  return text.substr(0, text.size() - 1);
}

TEST(DataFiles, FilesNamedAsHeldOutAreNotTrained) {
  EXPECT_EQ(splits_of({"data.jsonl", "validation.jsonl", "test.jsonl"}),
            "data.jsonl | validation.jsonl | test.jsonl");
  EXPECT_EQ(splits_of({"train.jsonl.gz", "test.jsonl"}), "train.jsonl.gz | | test.jsonl");
  EXPECT_EQ(splits_of({"a.csv", "gsm8k_test.csv", "evalSet.csv", "held-out.csv", "testdata.csv.zst",
                       "contest.csv", "dev_tips.csv"}),
            "a.csv contest.csv dev_tips.csv | evalSet.csv held-out.csv | gsm8k_test.csv testdata.csv.zst");
  EXPECT_EQ(splits_of({"training_data/a.json", "training_data/test.json", "train/blood-test.json",
                       "dev/0-of-1.json"}),
            "train/blood-test.json training_data/a.json | dev/0-of-1.json | training_data/test.json");
  EXPECT_EQ(splits_of({"wiki.train.txt", "wiki.valid.txt", "test.txt"}),
            "wiki.train.txt | wiki.valid.txt | test.txt");
  EXPECT_THAT(error_of([] { splits_of({"test.jsonl"}); }),
              HasSubstr("only test or validation data, such as test.jsonl"));
  EXPECT_EQ(splits_of({"test.jsonl"}, true), "| | test.jsonl");
}

TEST(DataFiles, APluralAloneIsASplit) {
  EXPECT_EQ(splits_of({"a.jsonl", "evals/a.jsonl", "tests.jsonl", "unit_tests.jsonl"}),
            "a.jsonl unit_tests.jsonl | evals/a.jsonl | tests.jsonl");
  EXPECT_EQ(splits_of({"a.txt", "tests.txt"}), "a.txt tests.txt | |");
}

TEST(DataFiles, WhatTheSplitsCameFromIsNotTrained) {
  EXPECT_EQ(splits_of({"all_data.jsonl", "metadata.json", "test.jsonl", "train.jsonl"}),
            "train.jsonl | | test.jsonl");
  EXPECT_EQ(splits_of({"all.jsonl", "test.jsonl"}), "all.jsonl | | test.jsonl");
  EXPECT_EQ(splits_of({"requirements.txt", "train.txt"}), "train.txt | |");
}

TEST(DataFiles, WordsInTitlesAreNoSplits) {
  EXPECT_EQ(splits_of({"blood-test.md", "dev-setup.md", "holidays.md", "staff-training.md", "testing.md",
                       "eye test.txt"}),
            "blood-test.md dev-setup.md eye test.txt holidays.md staff-training.md testing.md | |");
}

TEST(DataFiles, OnlyTheRowsAreReadBesideNotes) {
  EXPECT_EQ(splits_of({"data.jsonl", "requirements.txt", "CHANGELOG.md", "README.md", "config.json", "x.png",
                       ".cache/a.csv"}),
            "data.jsonl | |");
  EXPECT_EQ(splits_of({"table.txt", "notes.txt", "train/a.md"}), "table.txt train/a.md | |");
  EXPECT_THAT(error_of([] { splits_of({"a.md", "b.md", "c.md", "d.md", "e.md", "f.md", "days.csv"}); }),
              HasSubstr("6 documents, and also rows, in days.csv"));
}

TEST(DataFiles, TheSourceOfAFileIsNotReadWithIt) {
  EXPECT_EQ(splits_of({"a.csv", "a.csv.gz", "a.csv.bz2", "a.xlsx", "~$b.xlsx", "archive.zip"}), "a.csv | |");
}

TEST_F(LoadDataset, ATrainingFileThatCannotBeReadIsAnError) {
  const std::array<std::string, 3> cases[] = {
      {"train.xlsx", "PK\x03\x04", "Excel"},
      {"data.zip", "PK\x03\x04", "zip"},
      {"train.jsonl.xz", "\xFD\x37zXZ", "xz"},
      {"data-00000-of-00001.arrow", "\xFF\xFF\xFF\xFF", "save_to_disk"}};
  for (const auto& [name, bytes, format] : cases) {
    const TemporaryFolder folder;
    folder.write(name, bytes);
    folder.write("state.json", R"({"_split": null})");
    folder.write("test.jsonl", kText);
    EXPECT_THAT(error_of([&] { load_dataset(folder.path(), codec_, {}); }),
                AllOf(HasSubstr(name + ":1: "), HasSubstr(format)));
  }
}

TEST_F(LoadDataset, HeldOutFilesAreReadWhenAskedFor) {
  const Path train = folder_.write("a.jsonl", kText), test = folder_.write("test.jsonl", kText);
  const auto source = [&](const Path& data, bool held_out) {
    const Dataset dataset = load_dataset(data, codec_, {.held_out = held_out});
    EXPECT_EQ(dataset.sources.size(), 1U);
    return dataset.sources.at(0).file;
  };
  EXPECT_EQ(source(folder_.path(), false), train);
  EXPECT_EQ(source(folder_.path(), true), test);
  EXPECT_EQ(source(test, false), test);
  const Path valid = folder_.write("valid-0.jsonl", kText);
  EXPECT_EQ(source(folder_.path(), true), valid);
}

}  // namespace
}  // namespace temper
