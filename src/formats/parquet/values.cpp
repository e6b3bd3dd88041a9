// The JSON form of each type of value.

#include <chrono>
#include <string>

#include "base/json.h"
#include "base/quote.h"
#include "base/utf8.h"
#include "formats/parquet/schema.h"
#include "quant/dtype.h"

namespace temper::parquet {
namespace {

constexpr int64_t kMaxDecimalBytes = 32, kMaxDecimalDigits = 77;
constexpr int64_t kSecondsPerDay = 86400;

int64_t signed_value(std::string_view bytes) {
  return bytes.size() == 4 ? load<int32_t>(bytes) : load<int64_t>(bytes);
}

// `number` is in two's complement, most significant byte first.
std::string decimal_text(std::string number, size_t scale) {
  if (number.empty() || std::ssize(number) > kMaxDecimalBytes) {
    fail("expected a decimal of 1 to {} bytes, found {}", kMaxDecimalBytes, number.size());
  }
  const bool negative = static_cast<uint8_t>(number[0]) >= 0x80;
  unsigned carry = 1;
  for (auto byte = number.rbegin(); negative && byte != number.rend(); ++byte) {
    carry += static_cast<uint8_t>(~*byte);
    *byte = static_cast<char>(carry);
    carry >>= 8;
  }
  std::string text;  // backwards
  while (text.size() <= scale || number.find_first_not_of('\0') != std::string::npos) {
    unsigned remainder = 0;
    for (char& byte : number) {
      remainder = remainder * 256 + static_cast<uint8_t>(byte);
      byte = static_cast<char>(remainder / 10);
      remainder %= 10;
    }
    text += static_cast<char>('0' + remainder);
  }
  if (scale > 0) text.insert(scale, ".");
  if (negative) text += '-';
  return {text.rbegin(), text.rend()};
}

// Rounds down, and leaves the remainder in `value`.
int64_t divide_out(int64_t& value, int64_t divisor) {
  const int64_t quotient = value / divisor, remainder = value % divisor;
  value = remainder < 0 ? remainder + divisor : remainder;
  return remainder < 0 ? quotient - 1 : quotient;
}

// From days since 1970. The calendar repeats every 400 years, which brings any day within <chrono>'s range.
std::string date_text(int64_t days) {
  const int64_t cycles = divide_out(days, 146097);
  const std::chrono::year_month_day date{std::chrono::sys_days{std::chrono::days{days}}};
  return fmt::format("{:04}-{:02}-{:02}", int{date.year()} + 400 * cycles, unsigned{date.month()},
                     unsigned{date.day()});
}

int64_t ticks_per_second(int64_t scale) { return scale == 3 ? 1000 : scale == 6 ? 1000000 : 1000000000; }

// From ticks since midnight. A fraction of a second has no trailing zeros.
std::string time_text(int64_t ticks, int64_t scale) {
  const int64_t seconds = divide_out(ticks, ticks_per_second(scale));
  std::string text = fmt::format("{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
  if (ticks == 0) return text;
  text += fmt::format(".{:0{}}", ticks, scale);
  return text.substr(0, text.find_last_not_of('0') + 1);
}

std::string timestamp_text(int64_t days, int64_t ticks, int64_t scale, bool utc) {
  days += divide_out(ticks, kSecondsPerDay * ticks_per_second(scale));
  return fmt::format("{}T{}{}", date_text(days), time_text(ticks, scale), utc ? "Z" : "");
}

std::string uuid_text(std::string_view bytes) {
  std::string text;
  for (const char byte : bytes) text += fmt::format("{:02x}", static_cast<uint8_t>(byte));
  for (const size_t at : {8, 13, 18, 23}) text.insert(at, "-");
  return text;
}

Json unannotated_form(std::string_view bytes, Physical type) {
  constexpr int64_t kJulianDayOf1970 = 2440588;
  if (type == Physical::kBoolean) return bytes[0] != 0;
  if (type == Physical::kFloat) return load<float>(bytes);
  if (type == Physical::kDouble) return load<double>(bytes);
  if (type == Physical::kInt96) {  // Spark's timestamps: nanoseconds, then a Julian day
    return timestamp_text(load<int32_t>(bytes.substr(8)) - kJulianDayOf1970, load<int64_t>(bytes), 9, false);
  }
  return signed_value(bytes);
}

}  // namespace

bool has_json_form(const Field& field) {
  using enum Physical;
  const Physical type = field.physical;
  const bool is_integer = type == kInt32 || type == kInt64;
  if (type == kFixedBytes && (field.width < 1 || field.width > kMaxDecimalBytes)) return false;
  switch (field.meaning) {
    case Meaning::kNone:
      return type < kBytes;
    case Meaning::kNull:
      return true;
    case Meaning::kText:
    case Meaning::kJson:
      return type == kBytes;
    case Meaning::kUnsigned:
      return is_integer;
    case Meaning::kDate:
      return type == kInt32;
    case Meaning::kTime:
    case Meaning::kTimestamp:
      return is_integer && (field.scale == 3 || field.scale == 6 || field.scale == 9);
    case Meaning::kDecimal:
      return (is_integer || type >= kBytes) && field.scale >= 0 && field.scale <= kMaxDecimalDigits;
    case Meaning::kHalf:
      return type == kFixedBytes && field.width == 2;
    case Meaning::kUuid:
      return type == kFixedBytes && field.width == 16;
    default:
      return false;
  }
}

Json json_form(std::string_view bytes, const Field& field) {
  switch (field.meaning) {
    case Meaning::kNull:
      return nullptr;
    case Meaning::kText:
      if (!utf8::is_valid(bytes)) fail("expected UTF-8 text, found other bytes in {}", quote(bytes));
      return bytes;
    case Meaning::kJson:
      return parse_json(bytes, "its text");
    case Meaning::kUnsigned:
      return bytes.size() == 4 ? load<uint32_t>(bytes) : load<uint64_t>(bytes);
    case Meaning::kDate:
      return date_text(signed_value(bytes));
    case Meaning::kTime:
      return time_text(signed_value(bytes), field.scale);
    case Meaning::kTimestamp:
      return timestamp_text(0, signed_value(bytes), field.scale, field.utc);
    case Meaning::kDecimal:
      return decimal_text(
          field.physical >= Physical::kBytes ? std::string(bytes) : std::string(bytes.rbegin(), bytes.rend()),
          field.scale);
    case Meaning::kHalf:
      return f16_to_float(load<uint16_t>(bytes));
    case Meaning::kUuid:
      return uuid_text(bytes);
    default:
      return unannotated_form(bytes, field.physical);
  }
}

}  // namespace temper::parquet
