# Homebrew has not run this formula yet. The repository is its own tap: docs/install.md has the commands.
class Temper < Formula
  desc "Fine-tunes and runs language and image models on GPUs and CPUs"
  license "Apache-2.0"
  # The source is the tap's own clone, wherever that came from.
  head "file://#{File.dirname(__dir__)}", using: :git, branch: "main"

  depends_on "boost" => :build
  depends_on "cli11" => :build
  depends_on "cmake" => :build
  depends_on "ninja" => :build
  depends_on "nlohmann-json" => :build
  depends_on "pkgconf" => :build
  depends_on "fmt"
  depends_on "highway"
  depends_on "jpeg-turbo"
  depends_on "libcsv"
  depends_on "libpng"
  depends_on macos: :sonoma
  depends_on "openssl@3"
  depends_on "pcre2"
  depends_on "snappy"
  depends_on "utf8proc"
  depends_on "webp"
  depends_on "xxhash"
  depends_on "yaml-cpp"
  depends_on "zstd"

  def install
    system "cmake", "-S", ".", "-B", "build", "-G", "Ninja", "-DTEMPER_TESTS=OFF", *std_cmake_args
    system "cmake", "--build", "build"
    system "cmake", "--install", "build"
  end

  test do
    report = JSON.parse(shell_output("#{bin}/temper doctor --device cpu --json"))
    assert_empty report["failed"]
  end
end
