#include "formats/parquet/gzip.h"

#define ZLIB_CONST
#include <zlib.h>

#include <memory>

#include "base/error.h"

namespace temper::parquet {

uint32_t crc32(std::string_view bytes) {
  return ::crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

size_t gunzip(std::string_view from, std::span<char> to) {
  constexpr int kGzipWindow = MAX_WBITS + 16;
  z_stream stream{.next_in = reinterpret_cast<const Bytef*>(from.data()),
                  .avail_in = static_cast<uInt>(from.size()),
                  .next_out = reinterpret_cast<Bytef*>(to.data()),
                  .avail_out = static_cast<uInt>(to.size())};
  if (inflateInit2(&stream, kGzipWindow) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, int (*)(z_stream*)> owner(&stream, inflateEnd);
  for (; stream.avail_in > 0; inflateReset(&stream)) {
    if (inflate(&stream, Z_FINISH) != Z_STREAM_END)
      fail("damaged: a page's gzip data: {}",
           stream.msg != nullptr ? stream.msg : "it has another size than stated");
  }
  return to.size() - stream.avail_out;
}

}  // namespace temper::parquet
