#include "core/checkpoint/safetensors.h"

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <lockstep/error.h>

#include <cstdlib>
#include <fstream>
#include <random>
#include <set>

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

std::string file_of(const std::string& header, const std::string& data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header + data;
}

std::string bytes_file(const std::string& name, const std::string& data) {
  const std::string size = std::to_string(data.size());
  return file_of(R"({")" + name + R"(":{"dtype":"U8","shape":[)" + size +
                     R"(],"data_offsets":[0,)" + size + "]}}",
                 data);
}

std::string two_tensors() {
  return file_of(R"({"__metadata__":{"format":"pt"},)"
                 R"("b":{"dtype":"U8","shape":[3],"data_offsets":[8,11]},)"
                 R"("a":{"dtype":"BF16","shape":[2,2],"data_offsets":[0,8]}} )",
                 "01234567xyz");
}

std::string text_of(const StoredTensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size()};
}

class Safetensors : public testing::Test {
 protected:
  Safetensors() {
    std::string pattern = fs::temp_directory_path() / "safetensors-XXXXXX";
    folder = ::mkdtemp(pattern.data());
  }
  ~Safetensors() override { fs::remove_all(folder); }

  void write(const std::string& name, const std::string& contents) const {
    fs::remove(folder / name);
    std::ofstream(folder / name, std::ios::binary) << contents;
  }

  void write_index(const std::string& map) const {
    write("model.safetensors.index.json", R"({"weight_map":)" + map + "}");
  }

  std::string refusal() const {
    try {
      const Checkpoint checkpoint(folder);
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), ErrorCode::invalid_argument);
      return error.what();
    }
    return "accepted";
  }

  std::string refusal_of(const std::string& contents) const {
    write("model.safetensors", contents);
    return refusal();
  }

  uint64_t fingerprint_of(const std::string& contents) const {
    write("model.safetensors", contents);
    return Checkpoint(folder).fingerprint();
  }

  fs::path folder;
};

TEST_F(Safetensors, ReadsTensorsAndReadsThemAgainAfterRelease) {
  write("model.safetensors", two_tensors());
  const Checkpoint checkpoint(folder);
  const StoredTensor& a = *checkpoint.find("a");
  EXPECT_EQ(a.dtype, DType::bfloat16);
  EXPECT_THAT(a.shape, ElementsAre(2, 2));
  EXPECT_EQ(a.file, (folder / "model.safetensors").string());
  EXPECT_EQ(text_of(a), "01234567");
  Checkpoint::release(a.bytes);
  EXPECT_EQ(text_of(a), "01234567");
  EXPECT_EQ(text_of(*checkpoint.find("b")), "xyz");
  EXPECT_EQ(checkpoint.find("__metadata__"), nullptr);
}

TEST_F(Safetensors, KeepsScalarsEmptyTensorsAndUnknownTypes) {
  write("model.safetensors",
        file_of(R"({"scalar":{"dtype":"F32","shape":[],"data_offsets":[0,4]},)"
                R"("empty":{"dtype":"F32","shape":[0,7],"data_offsets":[0,0]},)"
                R"("mask":{"dtype":"BOOL","shape":[2],"data_offsets":[4,6]}})",
                "123456"));
  const Checkpoint checkpoint(folder);
  EXPECT_EQ(text_of(*checkpoint.find("scalar")), "1234");
  EXPECT_TRUE(checkpoint.find("empty")->bytes.empty());
  EXPECT_EQ(checkpoint.find("mask")->dtype, std::nullopt);
  EXPECT_EQ(checkpoint.find("mask")->dtype_name, "BOOL");
}

TEST_F(Safetensors, AFileCutAtAnyByteIsCutShort) {
  const std::string whole = two_tensors();
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THAT(refusal_of(whole.substr(0, size)), HasSubstr("model.safetensors is cut short"));
  }
}

TEST_F(Safetensors, NamesWhatIsNotWeights) {
  EXPECT_THAT(refusal(), HasSubstr("model.safetensors is missing"));
  write("pytorch_model.bin", "pickle");
  EXPECT_THAT(refusal(), AllOf(HasSubstr("pytorch_model.bin"), HasSubstr("python -c")));
  EXPECT_THAT(refusal_of("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"),
              HasSubstr("model.safetensors is a Git LFS pointer"));
  EXPECT_THAT(refusal_of("<!DOCTYPE html><html>"), HasSubstr("model.safetensors is a web page"));
  fs::remove(folder / "model.safetensors");
  fs::create_symlink("gone", folder / "model.safetensors");
  EXPECT_THAT(refusal(), HasSubstr("model.safetensors: No such file"));
}

TEST_F(Safetensors, ChecksEveryHeaderField) {
  for (const std::string fields : {
           R"(7)",
           R"({"shape":[1],"data_offsets":[0,4]})",
           R"({"dtype":4,"shape":[1],"data_offsets":[0,4]})",
           R"({"dtype":"F32","data_offsets":[0,4]})",
           R"({"dtype":"F32","shape":[-1,-1],"data_offsets":[0,4]})",
           R"({"dtype":"F32","shape":[1.0],"data_offsets":[0,4]})",
           R"({"dtype":"F32","shape":[2],"data_offsets":[0,4]})",
           R"({"dtype":"I8","shape":[5],"data_offsets":[0,4]})",
           R"({"dtype":"F8_E8M0","shape":[5],"data_offsets":[0,4]})",
           R"({"dtype":"F32","shape":[4611686018427387905],"data_offsets":[0,4]})",
           R"({"dtype":"F32","shape":[1],"data_offsets":[4]})",
           R"({"dtype":"F32","shape":[1],"data_offsets":[4,0]})",
           R"({"dtype":"F32","shape":[1],"data_offsets":[-4,0]})",
           R"({"dtype":"BOOL","shape":[1],"data_offsets":[0,18446744073709551615]})",
           R"({"dtype":"U8","shape":[2],"data_offsets":[2,4]})",
           R"({"dtype":"U8","shape":[2],"data_offsets":[0,2]})",
           R"({"dtype":"F32","shape":[1],"data_offsets":[0,4]},
              "overlap":{"dtype":"U8","shape":[2],"data_offsets":[2,4]})",
           R"({"dtype":)",
       }) {
    EXPECT_THAT(refusal_of(file_of(R"({"a":)" + fields + "}", "1234")),
                HasSubstr("model.safetensors is damaged"))
        << fields;
  }
}

TEST_F(Safetensors, RandomDamageIsRefusedOrStaysInsideTheFile) {
  std::mt19937 random(1);
  for (int round = 0; round < 1000; ++round) {
    std::string file = two_tensors();
    file[random() % file.size()] = "0123456789-,[]{}\"e\xff"[random() % 19];
    if (refusal_of(file) != "accepted") continue;
    const Checkpoint checkpoint(folder);
    for (const char* name : {"a", "b"}) {
      if (const StoredTensor* tensor = checkpoint.find(name)) {
        EXPECT_THAT(file, HasSubstr(text_of(*tensor)));
      }
    }
  }
}

TEST_F(Safetensors, ReadsShardsAsTheIndexSays) {
  write("1.safetensors", two_tensors());
  write("2.safetensors", bytes_file("b", "newer"));
  write_index(R"({"a":"1.safetensors","b":"2.safetensors"})");
  const Checkpoint checkpoint(folder);
  EXPECT_EQ(text_of(*checkpoint.find("a")), "01234567");
  EXPECT_EQ(text_of(*checkpoint.find("b")), "newer");
}

TEST_F(Safetensors, RefusesABadIndex) {
  write("1.safetensors", two_tensors());
  write_index(R"({"a":"2.safetensors"})");
  EXPECT_THAT(refusal(), HasSubstr("2.safetensors is missing"));
  write_index(R"({"c":"1.safetensors"})");
  EXPECT_THAT(refusal(), HasSubstr("1.safetensors lacks the tensor c"));
  write_index("[]");
  EXPECT_THAT(refusal(), HasSubstr("no weight_map"));
  for (const fs::path& outside :
       {folder / "1.safetensors", ".." / folder.filename() / "1.safetensors", fs::path()}) {
    write_index(R"({"a":")" + outside.string() + R"("})");
    EXPECT_THAT(refusal(), HasSubstr("not a file inside the model's folder"));
  }
}

TEST_F(Safetensors, TheFingerprintFollowsTheWeightsAndNotTheFiles) {
  const std::string large(1 << 20, 'x');
  const uint64_t original = fingerprint_of(bytes_file("a", large));
  EXPECT_NE(fingerprint_of(bytes_file("b", large)), original);
  EXPECT_NE(fingerprint_of(bytes_file("a", large.substr(1) + "y")), original);
  EXPECT_NE(fingerprint_of(bytes_file("a", "123")), fingerprint_of(bytes_file("a", "1x3")));

  fs::remove(folder / "model.safetensors");
  write("shard.safetensors", bytes_file("a", large));
  write_index(R"({"a":"shard.safetensors"})");
  EXPECT_EQ(Checkpoint(folder).fingerprint(), original);
}

TEST_F(Safetensors, UnreadTensorsCountAsAbsent) {
  const uint64_t alone = fingerprint_of(bytes_file("b", "xyz"));
  const TensorFilter unread = [](std::string_view name) { return name != "b"; };
  write("model.safetensors", two_tensors());
  EXPECT_EQ(Checkpoint(folder, unread).find("a"), nullptr);
  EXPECT_EQ(Checkpoint(folder, unread).fingerprint(), alone);

  fs::rename(folder / "model.safetensors", folder / "1.safetensors");
  write_index(R"({"a":"1.safetensors","b":"1.safetensors","c":"absent.safetensors"})");
  EXPECT_EQ(Checkpoint(folder, unread).fingerprint(), alone);
  EXPECT_THAT(refusal(), HasSubstr("absent.safetensors is missing"));
}

TEST_F(Safetensors, TheFingerprintFollowsEachExpertAndEachKindOfItsMatrices) {
  const auto with_changed = [&](const std::string& part) {
    std::string header;
    std::string data;
    for (int expert = 0; expert < 12; ++expert) {
      for (const std::string kind : {"down", "gate", "scale", "up"}) {
        const std::string name = fmt::format("mlp.experts.{}.{}", expert, kind);
        const size_t size = kind == "scale" ? 4 : 5000;
        header +=
            fmt::format(R"({}"{}":{{"dtype":"U8","shape":[{}],"data_offsets":[{},{}]}})",
                        header.empty() ? "{" : ",", name, size, data.size(), data.size() + size);
        data.append(size, name.find(part) != name.npos && kind != "scale" ? 'y' : 'x');
      }
    }
    return fingerprint_of(file_of(header + "}", data));
  };
  std::set<uint64_t> seen;
  for (const char* part : {"none", "down", "gate", "up"}) seen.insert(with_changed(part));
  for (int expert = 0; expert < 12; ++expert)
    seen.insert(with_changed(fmt::format(".{}.", expert)));
  EXPECT_EQ(seen.size(), 16U);
}

}  // namespace
}  // namespace lockstep
