#include <webp/demux.h>

#include <memory>

#include "formats/image/codecs.h"

namespace temper::codecs {
namespace {

std::string webp_chunk(const WebPDemuxer* file, const char* type) {
  WebPChunkIterator found{};
  if (WebPDemuxGetChunk(file, type, 1, &found) == 0) return "";
  std::string bytes(found.chunk.bytes, found.chunk.bytes + found.chunk.size);
  WebPDemuxReleaseChunkIterator(&found);
  return bytes;
}

}  // namespace

Stored read_webp(std::string_view bytes, Depth depth) {
  const WebPData data{reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()};
  if (size_t{number_at(bytes, 4, 4, false)} + 8 > bytes.size()) fail("a damaged WebP file: it is cut short");
  const std::unique_ptr<WebPDemuxer, void (*)(WebPDemuxer*)> file(WebPDemux(&data), WebPDemuxDelete);
  if (!file) fail("a damaged WebP file: its headers cannot be read");
  Stored stored{.size = checked_size(WebPDemuxGetI(file.get(), WEBP_FF_CANVAS_WIDTH),
                                     WebPDemuxGetI(file.get(), WEBP_FF_CANVAS_HEIGHT)),
                .channels = 4,
                .exif = webp_chunk(file.get(), "EXIF"),
                .profile = webp_chunk(file.get(), "ICCP"),
                .animated = WebPDemuxGetI(file.get(), WEBP_FF_FRAME_COUNT) > 1};

  // WebPAnimDecoder takes a still image for an animation of one frame, and gives RGBA.
  const std::unique_ptr<WebPAnimDecoder, void (*)(WebPAnimDecoder*)> decoder(
      WebPAnimDecoderNew(&data, nullptr), WebPAnimDecoderDelete);
  uint8_t* frame = nullptr;
  int milliseconds = 0;
  if (!decoder || WebPAnimDecoderGetNext(decoder.get(), &frame, &milliseconds) == 0)
    fail("a damaged WebP file: its pixels cannot be decoded");
  if (depth == Depth::kPixels) stored.pixels.assign(frame, frame + stored.size.area() * 4);
  return stored;
}

}  // namespace temper::codecs
