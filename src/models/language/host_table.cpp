#include "models/language/host_table.h"

#include <cstring>

#include "checkpoints/weights.h"

namespace temper {

Tensor look_up_on_host(nn::Tape& tape, const HostTensor& table, const std::vector<int32_t>& ids,
                       float scale) {
  const int64_t width = table.shape[1];
  Tensor out = tape.activation(std::ssize(ids), width);
  tape.backend().write_rows(out, [&](int64_t row, char* to) {
    const int64_t id = ids[row], bytes = width * size_of(out.type);
    if (table.type == out.type && scale == 1) {
      std::memcpy(to, static_cast<const char*>(table.data) + id * bytes, bytes);
      return;
    }
    std::vector<float> values(width);
    decode_rows(table, id, 1, values.data());
    for (float& value : values) value *= scale;
    convert(DType::kF32, values.data(), out.type, to, width);
  });
  return out;
}

}  // namespace temper
