#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <memory>

#include "formats/image/codecs.h"

// libjpeg's headers need <cstdio> first.
#include <jerror.h>
#include <jpeglib.h>

namespace temper::codecs {
namespace {

constexpr int kMaxJpegScans = 500;  // encoders make about ten, and each can cost a pass over the image
constexpr int kMaxStrayBytes = 8;

struct JpegReader {
  JumpGuard guard{"a damaged or unsupported JPEG file"};
  std::string_view bytes;
  jpeg_decompress_struct state{};
  jpeg_error_mgr errors{};
  jpeg_progress_mgr progress{};

  ~JpegReader() { jpeg_destroy_decompress(&state); }
};

JpegReader& jpeg_reader_of(j_common_ptr state) { return *static_cast<JpegReader*>(state->client_data); }

void leave_jpeg(j_common_ptr state) {
  std::array<char, JMSG_LENGTH_MAX> problem{};
  state->err->format_message(state, problem.data());
  jpeg_reader_of(state).guard.leave(state->err->msg_code == JWRN_JPEG_EOF ? "it is cut short"
                                                                          : problem.data());
}

// Cameras pad a scan with a few bytes, or with zeros. More left over means that the decoder lost its place.
bool skipped_only_padding(const JpegReader& reader, size_t count) {
  if (reader.state.input_scan_number == 0 || count <= kMaxStrayBytes) return true;
  const size_t marker = reader.bytes.size() - reader.state.src->bytes_in_buffer;
  const std::string_view before = reader.bytes.substr(0, marker).substr(marker - std::min(marker, count));
  return std::ranges::count(before, '\0') + size_t{kMaxStrayBytes} >= count;
}

// After most warnings libjpeg goes on with made-up pixels.
void heed_jpeg_warning(j_common_ptr state, int level) {
  const int code = state->err->msg_code;
  if (level >= 0 || code == JWRN_JFIF_MAJOR || code == JWRN_NOT_SEQUENTIAL || code == JWRN_ADOBE_XFORM ||
      code == JWRN_BOGUS_ICC)
    return;
  if (code == JWRN_EXTRANEOUS_DATA && skipped_only_padding(jpeg_reader_of(state), state->err->msg_parm.i[0]))
    return;
  leave_jpeg(state);
}

void limit_jpeg_scans(j_common_ptr state) {
  JpegReader& reader = jpeg_reader_of(state);
  if (reader.state.input_scan_number > kMaxJpegScans) reader.guard.leave("it has more than 500 scans");
}

std::string jpeg_exif(const jpeg_decompress_struct& state) {
  for (jpeg_saved_marker_ptr marker = state.marker_list; marker != nullptr; marker = marker->next) {
    const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
    if (marker->marker == JPEG_APP0 + 1 && data.starts_with("Exif")) return std::string(data);
  }
  return "";
}

// Inks are stored inverted, as Photoshop began: 255 is none.
void inks_to_rgb(std::vector<uint8_t>& pixels) {
  const size_t count = pixels.size() / 4;
  for (size_t i = 0; i < count; ++i) {
    const int black = pixels[4 * i + 3];
    for (size_t c = 0; c < 3; ++c) pixels[3 * i + c] = (pixels[4 * i + c] * black + 127) / 255;
  }
  pixels.resize(3 * count);
}

}  // namespace

Stored read_jpeg(std::string_view bytes, Depth depth) {
  JpegReader reader{.bytes = bytes};
  jpeg_decompress_struct& state = reader.state;
  state.err = jpeg_std_error(&reader.errors);
  state.client_data = &reader;
  reader.errors.error_exit = leave_jpeg;
  reader.errors.emit_message = heed_jpeg_warning;
  reader.progress.progress_monitor = limit_jpeg_scans;
  JOCTET* profile = nullptr;
  unsigned profile_bytes = 0;
  reader.guard.run([&] {
    jpeg_create_decompress(&state);
    state.progress = &reader.progress;
    jpeg_mem_src(&state, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
    for (const int marker : {JPEG_APP0 + 1, JPEG_APP0 + 2}) jpeg_save_markers(&state, marker, 0xFFFF);
    jpeg_read_header(&state, TRUE);
    jpeg_read_icc_profile(&state, &profile, &profile_bytes);
  });
  const std::unique_ptr<JOCTET, void (*)(void*)> owner(profile, std::free);
  Stored stored{.size = checked_size(state.image_width, state.image_height),
                .exif = jpeg_exif(state),
                .profile = std::string(profile, profile + profile_bytes)};

  const bool inks = state.num_components == 4;
  state.out_color_space = inks ? JCS_CMYK : JCS_RGB;
  if (depth == Depth::kCheck) state.scale_denom = 8;
  reader.guard.run([&] { jpeg_start_decompress(&state); });
  const size_t stride = size_t{state.output_width} * state.output_components;
  stored.pixels.resize(stride * state.output_height);
  reader.guard.run([&] {
    while (state.output_scanline < state.output_height) {
      JSAMPROW row = &stored.pixels[state.output_scanline * stride];
      jpeg_read_scanlines(&state, &row, 1);
    }
    jpeg_finish_decompress(&state);
  });
  if (inks) inks_to_rgb(stored.pixels);
  return stored;
}

}  // namespace temper::codecs
