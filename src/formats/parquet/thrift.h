#pragma once

#include <cstdint>
#include <string_view>

#include "formats/parquet/cursor.h"

namespace temper::parquet {

// One value in Thrift's compact protocol, waiting at a cursor. Reading it moves the cursor past it. A field
// or element that its visitor leaves unread is skipped.
class Thrift {
 public:
  // The outermost value, which is a struct.
  explicit Thrift(Cursor& in) : Thrift(in, kStruct, 0) {}

  bool boolean() {
    expect(type_ == kTrue || type_ == kFalse, "a boolean");
    return type_ == kTrue;
  }

  int64_t integer() {
    expect(type_ >= kByte && type_ <= kI64, "an integer");
    return type_ == kByte ? static_cast<int8_t>(in_.byte()) : in_.zigzag();
  }

  // A size, count, offset or enumeration: small enough that sums of a few cannot overflow.
  int64_t natural() {
    const int64_t value = integer();
    if (value < 0 || value >= int64_t{1} << 56) fail("damaged: expected a size or count, found {}", value);
    return value;
  }

  std::string_view binary() {
    expect(type_ == kBinary, "a string");
    return in_.take(in_.varint());
  }

  // visit(int id, Thrift& field)
  template <class Visit>
  void fields(Visit visit) {
    expect(type_ == kStruct, "a struct");
    uint16_t id = 0;
    while (const uint8_t head = in_.byte()) {
      id = static_cast<uint16_t>(head >> 4 != 0 ? id + (head >> 4) : in_.zigzag());
      Thrift field(in_, head & 15, depth_ + 1);
      visit(id, field);
      field.skip();
    }
  }

  // visit(Thrift& element)
  template <class Visit>
  void elements(Visit visit) {
    expect(type_ == kList || type_ == kSet, "a list");
    const uint8_t head = in_.byte();
    for (uint64_t left = head >> 4 == 15 ? in_.varint() : head >> 4; left > 0; --left) {
      Thrift element = member(head & 15);
      visit(element);
      element.skip();
    }
  }

 private:
  enum : int {
    kTrue = 1,
    kFalse,
    kByte,
    kI16,
    kI32,
    kI64,
    kDouble,
    kBinary,
    kList,
    kSet,
    kMap,
    kStruct,
    kUuid
  };
  static constexpr int kMaxDepth = 32;  // Parquet's own structs go 8 deep

  Thrift(Cursor& in, int type, int depth) : in_(in), type_(type), depth_(depth) {
    if (depth > kMaxDepth) fail("damaged: metadata is nested more than {} levels deep", kMaxDepth);
  }

  void expect(bool found, std::string_view wanted) {
    if (!found) fail("damaged: expected {} in the metadata, found Thrift type {}", wanted, type_);
    unread_ = false;
  }

  // In a container a boolean has a byte of its own. So every member takes a byte or more, and a false count
  // runs into the end of the data.
  Thrift member(int type) { return {in_, type == kTrue || type == kFalse ? kByte : type, depth_ + 1}; }

  void skip() {
    if (!unread_ || type_ == kTrue || type_ == kFalse) return;
    if (type_ == kDouble || type_ == kUuid) {
      in_.take(type_ == kDouble ? 8 : 16);
    } else if (type_ == kBinary) {
      binary();
    } else if (type_ == kList || type_ == kSet) {
      elements([](Thrift&) {});
    } else if (type_ == kStruct) {
      fields([](int, Thrift&) {});
    } else if (type_ == kMap) {
      uint64_t left = in_.varint();
      for (const uint8_t types = left > 0 ? in_.byte() : 0; left > 0; --left) {
        member(types >> 4).skip();
        member(types & 15).skip();
      }
    } else {
      integer();
    }
  }

  Cursor& in_;
  int type_;
  int depth_;
  bool unread_ = true;
};

}  // namespace temper::parquet
