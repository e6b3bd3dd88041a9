#!/usr/bin/env bash
# fuzz.sh [NAME] [SECONDS]: runs one parser's libFuzzer target, or "all" in turn, for SECONDS (600) each.
# Under build/fuzz/NAME, corpus/ is kept between runs, and an input that fails is left in findings/.
# To see its message, run build/fuzz/build/tests/fuzz/NAME_fuzzer on it.
set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "$0")/../.." && pwd)
# shellcheck source=scripts/setup.sh
. "$root/scripts/setup.sh"

folder=$root/build/fuzz
fixtures=$root/tests/fixtures
known='parquet safetensors pickle jinja tokenizer tokenizer_model gguf gguf_config gguf_text'
names=${1:-all}
seconds=${2:-600}
[ "$names" != all ] || names=$known
[[ " $known " == *" $names "* ]] || die "expected all or one of: $known; found $names"
[[ $seconds =~ ^[1-9][0-9]*$ ]] || die "expected a number of seconds, found $seconds"

# copy_seeds FOLDER PATTERN, from the fixtures into seeds/.
copy_seeds() {
  local file count=0
  find "$fixtures/$1" -type f -name "$2" | while IFS= read -r file; do cp "$file" "seeds/$((count += 1))"; done
}

make_seeds() {
  case $1 in
    parquet) copy_seeds parquet '*.parquet' ;;
    safetensors) copy_seeds safetensors '*.safetensors' ;;
    pickle) copy_seeds pytorch '*.pth' ;;
    tokenizer) copy_seeds tokenizers tokenizer.json ;;
    tokenizer_model) copy_seeds meta_llama '*.model' ;;
    gguf) copy_seeds gguf '*.gguf' ;;
    gguf_config) copy_seeds gguf 'bare_*.gguf' ;;
    gguf_text) copy_seeds gguf '*_tokens.gguf' ;;
    jinja)
      python3 - "$fixtures/jinja/cases.json" <<'END'
import json, pathlib, sys
for i, case in enumerate(json.loads(pathlib.Path(sys.argv[1]).read_bytes())["cases"]):
    pathlib.Path(f"seeds/{i}").write_bytes(case[0].encode())
END
      ;;
  esac
}

install_packages build fuzz python
# Apple's clang has no libFuzzer, so this is always LLVM's own.
if [ "$(uname -s)" = Darwin ]; then clang=$(brew --prefix llvm@19)/bin/clang suffix=; else clang=clang suffix=-19; fi
# The parsers use no vectors, so one of Highway's instruction sets is enough.
flags='-O1 -gline-tables-only -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all'
flags="$flags -D_GLIBCXX_ASSERTIONS -DHWY_COMPILE_ONLY_STATIC"
cmake -S "$root" -B "$folder/build" -G Ninja -DTEMPER_TESTS=OFF -DTEMPER_FUZZ=ON -DCMAKE_BUILD_TYPE=None \
  -DCMAKE_C_COMPILER="$clang$suffix" -DCMAKE_CXX_COMPILER="$clang++$suffix" -DCMAKE_CXX_FLAGS="$flags" >&2

failed=
for name in $names; do
  cmake --build "$folder/build" --target "${name}_fuzzer" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(cores)}" >&2
  rm -rf "$folder/$name/seeds"
  mkdir -p "$folder/$name"/{seeds,corpus,findings}
  cd "$folder/$name"
  make_seeds "$name"
  # AddressSanitizer's default quarantine of freed memory would take a quarter of the limit.
  ASAN_OPTIONS=quarantine_size_mb=32:${ASAN_OPTIONS:-} "$folder/build/tests/fuzz/${name}_fuzzer" corpus seeds \
    -max_total_time="$seconds" -rss_limit_mb=1024 -timeout=60 -close_fd_mask=2 -artifact_prefix=findings/ \
    -print_final_stats=1 || failed="$failed $name"
done
[ -z "$failed" ] || die "fuzzing failed:$failed; the inputs are in build/fuzz/NAME/findings"
say "fuzzing found nothing"
