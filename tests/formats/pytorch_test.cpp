#include "formats/pytorch/pytorch.h"

#include "base/error.h"
#include "base/integers.h"
#include "formats/checkpoint.h"
#include "formats/pytorch/pickle.h"
#include "formats/pytorch/zip.h"
#include "support/support.h"

namespace temper {
namespace {

Path torch_file(const std::string& name) { return fixture("pytorch/" + name); }

std::string values_of(const HostTensor& tensor) {
  return {static_cast<const char*>(tensor.data), static_cast<size_t>(tensor.bytes())};
}

TEST(PyTorch, ReadsViewsOfEveryTypeAsPyTorchDoes) {
  const TensorMap wanted = read_safetensors(torch_file("views.safetensors"));
  for (const char* file : {"views.pth", "protocol4.pth", "zip64.pth"}) {
    const TensorMap tensors = read_pytorch(torch_file(file));
    ASSERT_EQ(tensors.size(), wanted.size());
    for (const auto& [name, tensor] : tensors) {
      SCOPED_TRACE(file + (" " + name));
      release_pages(tensor);  // which must harm neither a mapped tensor nor a copy
      EXPECT_EQ(tensor.type, wanted.at(name).type);
      EXPECT_EQ(tensor.shape, wanted.at(name).shape);
      EXPECT_EQ(values_of(tensor), values_of(wanted.at(name)));
    }
  }
}

TEST(PyTorch, ContiguousViewsStayInTheMappedFile) {
  const TensorMap tensors = read_pytorch(torch_file("views.pth"));
  const HostTensor& grid = tensors.at("grid");
  EXPECT_EQ(tensors.at("tied").data, grid.data);
  EXPECT_EQ(tensors.at("offset").data, static_cast<const float*>(grid.data) + 60);
  EXPECT_EQ(tensors.at("bf16").owner, grid.owner);
  EXPECT_NE(tensors.at("permuted").owner, grid.owner);
}

TEST(PyTorch, RefusesWhatIsNoDictionaryOfPlainTensors) {
  const std::map<std::string, std::string> reasons{{"code.pth", ".print\", which is refused"},
                                                   {"i64.pth", "torch.LongStorage"},
                                                   {"nested.pth", "\"model\": expected a tensor"},
                                                   {"huge.pth", "far more memory"},
                                                   {"negated.pth", "6 arguments, found 7"},
                                                   {"legacy.pth", "before 1.6"},
                                                   {"deflated.pth", "compressed"},
                                                   {"views.safetensors", "expected a zip archive"}};
  for (const auto& entry : reasons) {
    EXPECT_THAT(error_of([&] { read_pytorch(torch_file(entry.first)); }),
                AllOf(HasSubstr(entry.first), HasSubstr(entry.second)));
  }
  EXPECT_THAT(error_of([] { parse_pytorch("version https://git-lfs", nullptr); }), HasSubstr("git lfs pull"));
}

TEST(PyTorch, RefusesOtherGlobalsAndOpcodesByName) {
  const auto refusal = [](const std::string& pickle) { return error_of([&] { parse_state_dict(pickle); }); };
  EXPECT_THAT(refusal("cos\nsystem\n."), HasSubstr("\"os.system\""));
  EXPECT_THAT(refusal("\x8c\x02os\x8c\x05popen\x93."), HasSubstr("\"os.popen\""));
  EXPECT_THAT(refusal("(ios\nsystem\n."), HasSubstr("opcode 0x69"));
  EXPECT_THAT(refusal("})R."), HasSubstr("makes a call"));
  EXPECT_THAT(refusal("X\xff\xff\xff\xff"), HasSubstr("4294967295 bytes"));
  EXPECT_THAT(refusal(std::string(3 * kMiB, '(')), HasSubstr("opcodes"));
}

TEST(PyTorch, RefusesSizesThatLie) {
  const auto refusal = [](const std::string& truth, const std::string& lie) {
    std::string bytes = read_file(torch_file("views.pth"), kMiB);
    bytes.replace(bytes.find(truth), lie.size(), lie);
    return error_of([&] { parse_pytorch(bytes, nullptr); });
  };
  EXPECT_THAT(refusal("K\4K\5K\6\x87", "K\5"), HasSubstr("reaches past its storage of 120"));
  EXPECT_THAT(refusal("K\x1eK\6K\1\x87", "K\x1f"), HasSubstr("reaches past its storage of 120"));
  EXPECT_THAT(refusal("Kxt", "Ky"), HasSubstr("should hold 121 values"));
  EXPECT_THAT(refusal("little", "bigend"), HasSubstr("little-endian"));
}

TEST(PyTorch, AFolderMayHoldOneFileOrShards) {
  const TemporaryFolder folder;
  EXPECT_FALSE(has_weights(folder.path()));
  std::filesystem::copy(torch_file("views.pth"), folder.path() / "part.bin");
  std::string entries;
  for (const auto& [name, tensor] : read_pytorch(torch_file("views.pth")))
    entries += fmt::format(R"({}"{}":"part.bin")", entries.empty() ? "" : ",", name);
  const Path index = folder.write("pytorch_model.bin.index.json", R"({"weight_map":{)" + entries + "}}");
  EXPECT_TRUE(has_weights(folder.path()));
  EXPECT_EQ(read_checkpoint(folder.path()).at("scalar").to_floats()[0], 45);

  std::filesystem::remove(index);
  std::filesystem::rename(folder.path() / "part.bin", folder.path() / "pytorch_model.bin");
  EXPECT_EQ(read_checkpoint(folder.path()).at("scalar").to_floats()[0], 45);
}

#if __has_include(<rapidcheck.h>)
TEST(PyTorch, ADamagedFileIsRefusedInOneLineOrStaysInBounds) {
  const std::string sound = read_file(torch_file("zip64.pth"), kMiB);
  const std::string_view pickle = stored_zip_entries(sound).at("views/data.pkl");
  const size_t pickle_start = pickle.data() - sound.data();
  const auto place = [](size_t begin, size_t end) {
    return rc::gen::resize(100, rc::gen::inRange(begin, end));
  };
  EXPECT_TRUE(rc::check([&] {
    for (int round = 0; round < 10; ++round) {
      std::string bytes = sound;
      bytes[*rc::gen::oneOf(place(0, bytes.size()), place(pickle_start, pickle_start + pickle.size()))] =
          static_cast<char>(*place(0, 256));
      const auto owner = std::make_shared<int>();
      try {
        for (const auto& [name, tensor] : parse_pytorch(bytes, owner)) {
          const int64_t offset = static_cast<const char*>(tensor.data) - bytes.data();
          if (tensor.owner == owner) RC_ASSERT(offset >= 0 && offset + tensor.bytes() <= std::ssize(bytes));
        }
      } catch (const Error& error) {
        RC_ASSERT(std::string(error.what()).find('\n') == std::string::npos);
      }
    }
    RC_ASSERT_THROWS_AS(parse_pytorch(sound.substr(0, *place(0, sound.size())), nullptr), Error);
  }));
}
#endif

}  // namespace
}  // namespace temper
