// A pickle is a program for a stack machine. Here it only builds inert records, which refer to each other by
// index, so that neither cycles nor depth can do harm.
#include "formats/pytorch/pickle.h"

#include <algorithm>
#include <array>
#include <span>
#include <string>

#include "base/byte_reader.h"
#include "base/integers.h"

namespace temper {
namespace {

// A tensor takes about 35 opcodes.
constexpr int64_t kMaxOpcodes = 2 * kMiB;
constexpr size_t kMaxPickledText = 1024;
constexpr size_t kMaxPickledRank = 16;

enum class Opcode : uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kFloat = 'G',
  kInt4 = 'J',
  kInt1 = 'K',
  kInt2 = 'M',
  kNone = 'N',
  kPersistentId = 'Q',
  kReduce = 'R',
  kText4 = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kBuild = 'b',
  kGlobal = 'c',
  kAppends = 'e',
  kGet1 = 'h',
  kGet4 = 'j',
  kPut1 = 'q',
  kPut4 = 'r',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProtocol = 0x80,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kTrue = 0x88,
  kFalse = 0x89,
  kLong = 0x8A,
  kText1 = 0x8C,
  kStackGlobal = 0x93,
  kMemoize = 0x94,
  kFrame = 0x95,
};

struct Pickled {
  enum Kind {
    kOther,  // None, a boolean or a float
    kInteger,
    kText,
    kTuple,
    kList,
    kDict,         // `items` are keys and values in turn
    kStorageType,  // `number` is a DType
    kStorage,      // `items` holds its persistent id
    kTensor,       // `items` holds the arguments that would rebuild it
    kDictMaker,
    kTensorMaker,
    kParameterMaker,
  };

  Kind kind = kOther;
  int64_t number = 0;
  std::string_view text;
  std::vector<uint32_t> items;
};

struct KnownGlobal {
  std::string_view name;
  Pickled::Kind kind;
  DType type = DType::kF32;
};

constexpr std::array kKnownGlobals{
    KnownGlobal{"collections.OrderedDict", Pickled::kDictMaker},
    KnownGlobal{"torch._utils._rebuild_tensor_v2", Pickled::kTensorMaker},
    KnownGlobal{"torch._utils._rebuild_parameter", Pickled::kParameterMaker},
    KnownGlobal{"torch.FloatStorage", Pickled::kStorageType, DType::kF32},
    KnownGlobal{"torch.HalfStorage", Pickled::kStorageType, DType::kF16},
    KnownGlobal{"torch.BFloat16Storage", Pickled::kStorageType, DType::kBF16},
    KnownGlobal{"torch.IntStorage", Pickled::kStorageType, DType::kI32},
    KnownGlobal{"torch.CharStorage", Pickled::kStorageType, DType::kI8},
    KnownGlobal{"torch.ByteStorage", Pickled::kStorageType, DType::kU8},
};

class Unpickler {
 public:
  explicit Unpickler(std::string_view pickle) : input_(pickle, "the pickle") {}

  std::map<std::string_view, PickledTensor> state_dict() {
    int64_t count = 0;
    for (auto opcode = input_.number<Opcode>(); opcode != Opcode::kStop; opcode = input_.number<Opcode>()) {
      step(opcode);
      if (++count > kMaxOpcodes) fail("the pickle has more than {} opcodes", kMaxOpcodes);
    }
    const std::vector<uint32_t>& items = as(pop(), Pickled::kDict, "a dictionary of tensors").items;
    if (items.size() > kMaxOpcodes / 8) fail("the pickle has more than {} tensors", kMaxOpcodes / 16);
    std::map<std::string_view, PickledTensor> tensors;
    for (size_t i = 0; i < items.size(); i += 2) {
      const std::string_view name = as(items[i], Pickled::kText, "a tensor's name").text;
      PickledTensor tensor = naming(fmt::format("{:?}", name), [&] { return tensor_at(items[i + 1]); });
      if (!tensors.emplace(name, std::move(tensor)).second) fail("tensor {:?} is listed twice", name);
    }
    return tensors;
  }

 private:
  void step(Opcode opcode) {
    using enum Opcode;
    switch (opcode) {
      case kProtocol:
      case kFrame:  // its length is only a hint for reading ahead
        input_.take(opcode == kFrame ? 8 : 1);
        return;

      // Scalars
      case kFloat:
        input_.take(8);
        [[fallthrough]];
      case kNone:
      case kTrue:
      case kFalse:
        return push({});
      case kInt1:
        return push({Pickled::kInteger, input_.number<uint8_t>()});
      case kInt2:
        return push({Pickled::kInteger, input_.number<uint16_t>()});
      case kInt4:
        return push({Pickled::kInteger, input_.number<int32_t>()});
      case kLong:
        return push({Pickled::kInteger, long_integer()});
      case kText1:
        return push({.kind = Pickled::kText, .text = text(input_.number<uint8_t>())});
      case kText4:
        return push({.kind = Pickled::kText, .text = text(input_.number<uint32_t>())});

      // Containers
      case kMark:
        return marks_.push_back(stack_.size());
      case kEmptyDict:
        return push({Pickled::kDict});
      case kEmptyList:
        return push({Pickled::kList});
      case kEmptyTuple:
        return push({Pickled::kTuple});
      case kTuple:
        return push({.kind = Pickled::kTuple, .items = pop_to_mark()});
      case kTuple1:
        return push({.kind = Pickled::kTuple, .items = pop(1)});
      case kTuple2:
        return push({.kind = Pickled::kTuple, .items = pop(2)});
      case kTuple3:
        return push({.kind = Pickled::kTuple, .items = pop(3)});
      case kAppend:
        return extend(Pickled::kList, pop(1));
      case kAppends:
        return extend(Pickled::kList, pop_to_mark());
      case kSetItem:
        return extend(Pickled::kDict, pop(2));
      case kSetItems:
        return extend(Pickled::kDict, pop_to_mark());

      // The memo
      case kPut1:
        return remember(input_.number<uint8_t>());
      case kPut4:
        return remember(input_.number<uint32_t>());
      case kMemoize:
        return remember(memo_.size());
      case kGet1:
        return recall(input_.number<uint8_t>());
      case kGet4:
        return recall(input_.number<uint32_t>());

      // Objects
      case kGlobal: {
        const std::string_view module = line();
        return push_global(module, line());
      }
      case kStackGlobal: {
        const std::vector<uint32_t> names = pop(2);
        return push_global(as(names[0], Pickled::kText, "a module's name").text,
                           as(names[1], Pickled::kText, "a global's name").text);
      }
      case kPersistentId:
        return push({.kind = Pickled::kStorage, .items = pop(1)});
      case kReduce:
        return reduce(pop(2));
      case kBuild:  // sets a state dictionary's `_metadata`: its modules' version numbers
        pop();
        as(top(), Pickled::kDict, "attributes only on a dictionary");
        return;
      default:
        fail("the pickle has the opcode 0x{:02X}, which no dictionary of tensors needs",
             static_cast<int>(opcode));
    }
  }

  void push_global(std::string_view module, std::string_view name) {
    const std::string full = fmt::format("{}.{}", module, name);
    for (const KnownGlobal& known : kKnownGlobals) {
      if (known.name == full) return push({known.kind, static_cast<int64_t>(known.type)});
    }
    if (module == "torch" && name.ends_with("Storage"))
      fail("expected tensors of type F32, F16, BF16, I32, I8 or U8, found {:?}", full);
    fail(
        "the pickle names {:?}, which is refused: only a dictionary of plain tensors is read, and no code is "
        "run",
        full);
  }

  void reduce(const std::vector<uint32_t>& call) {
    const Pickled::Kind maker = values_[call[0]].kind;
    const std::vector<uint32_t>& arguments = as(call[1], Pickled::kTuple, "a tuple of arguments").items;
    if (maker == Pickled::kDictMaker && arguments.empty()) return push({Pickled::kDict});
    if (maker == Pickled::kTensorMaker) return push({.kind = Pickled::kTensor, .items = {call[1]}});
    if (maker != Pickled::kParameterMaker || arguments.empty())
      fail("the pickle makes a call that builds neither a dictionary nor a tensor");
    stack_.push_back(arguments[0]);
  }

  // The arguments are the storage, offset, shape, strides, requires_grad and hooks. A seventh holds flags
  // that change the values, such as a pending negation.
  PickledTensor tensor_at(uint32_t index) const {
    const auto& arguments = values_[as(index, Pickled::kTensor, "a tensor").items[0]].items;
    if (arguments.size() != 6) fail("expected a tensor of 6 arguments, found {}", arguments.size());
    // ("storage", type, key, device, count)
    const uint32_t id = as(arguments[0], Pickled::kStorage, "a storage").items[0];
    const auto& storage = as(id, Pickled::kTuple, "a storage's description").items;
    if (storage.size() != 5) fail("expected a storage of 5 fields, found {}", storage.size());
    PickledTensor tensor{
        .type = static_cast<DType>(as(storage[1], Pickled::kStorageType, "a storage's type").number),
        .storage = as(storage[2], Pickled::kText, "a storage's key").text,
        .storage_count = size_at(storage[4]),
        .offset = size_at(arguments[1]),
        .shape = sizes_at(arguments[2]),
        .strides = sizes_at(arguments[3])};
    if (tensor.shape.size() != tensor.strides.size())
      fail("expected {} strides, found {}", tensor.shape.size(), tensor.strides.size());
    return tensor;
  }

  int64_t size_at(uint32_t index) const {
    const int64_t size = as(index, Pickled::kInteger, "a size").number;
    if (size < 0) fail("expected a size, found {}", size);
    return size;
  }

  std::vector<int64_t> sizes_at(uint32_t index) const {
    const std::vector<uint32_t>& items = as(index, Pickled::kTuple, "a tuple of sizes").items;
    if (items.size() > kMaxPickledRank)
      fail("expected at most {} dimensions, found {}", kMaxPickledRank, items.size());
    std::vector<int64_t> sizes(items.size());
    std::ranges::transform(items, sizes.begin(), [&](uint32_t item) { return size_at(item); });
    return sizes;
  }

  const Pickled& as(uint32_t index, Pickled::Kind kind, const char* wanted) const {
    static constexpr std::array kFound{"a scalar", "an integer",   "a string",       "a tuple",
                                       "a list",   "a dictionary", "a storage type", "a storage",
                                       "a tensor", "a class",      "a function",     "a function"};
    const Pickled& value = values_[index];
    if (value.kind != kind) fail("expected {} in the pickle, found {}", wanted, kFound.at(value.kind));
    return value;
  }

  // Little-endian two's complement.
  int64_t long_integer() {
    const std::string_view bytes = input_.take(input_.number<uint8_t>());
    if (bytes.size() > 8) fail("the pickle has an integer of {} bytes; expected at most 8", bytes.size());
    if (bytes.empty()) return 0;
    int64_t value = (bytes.back() & 0x80) != 0 ? -1 : 0;
    std::memcpy(&value, bytes.data(), bytes.size());
    return value;
  }

  std::string_view text(size_t size) {
    if (size > kMaxPickledText)
      fail("the pickle has a string of {} bytes; expected at most {}", size, kMaxPickledText);
    return input_.take(size);
  }

  std::string_view line() {
    const std::string_view found = text(std::min(input_.rest().find('\n'), input_.rest().size()));
    input_.take(1);
    return found;
  }

  void push(Pickled value) {
    stack_.push_back(values_.size());
    values_.push_back(std::move(value));
  }

  void require_values(size_t count) const {
    if (stack_.size() < count + (marks_.empty() ? 0 : marks_.back()))
      fail("the pickle is damaged: its stack runs empty");
  }

  uint32_t top() const {
    require_values(1);
    return stack_.back();
  }

  uint32_t pop() { return pop(1)[0]; }

  std::vector<uint32_t> pop(size_t count) {
    require_values(count);
    const auto last = std::span(stack_).last(count);
    std::vector<uint32_t> items(last.begin(), last.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  std::vector<uint32_t> pop_to_mark() {
    if (marks_.empty()) fail("the pickle is damaged: a mark is missing");
    std::vector<uint32_t> items = pop(stack_.size() - marks_.back());
    marks_.pop_back();
    return items;
  }

  void extend(Pickled::Kind kind, const std::vector<uint32_t>& items) {
    as(top(), kind, kind == Pickled::kDict ? "a dictionary" : "a list");
    if (kind == Pickled::kDict && items.size() % 2 != 0) fail("the pickle is damaged: a key has no value");
    std::vector<uint32_t>& target = values_[top()].items;
    target.insert(target.end(), items.begin(), items.end());
  }

  void remember(uint32_t key) { memo_[key] = top(); }

  void recall(uint32_t key) {
    const auto found = memo_.find(key);
    if (found == memo_.end()) fail("the pickle is damaged: it recalls value {}, which it never stored", key);
    stack_.push_back(found->second);
  }

  ByteReader input_;
  std::vector<Pickled> values_;
  std::vector<uint32_t> stack_;  // of indices into values_
  std::vector<size_t> marks_;    // heights of the stack
  std::map<uint32_t, uint32_t> memo_;
};

}  // namespace

std::map<std::string_view, PickledTensor> parse_state_dict(std::string_view pickle) {
  return Unpickler(pickle).state_dict();
}

}  // namespace temper
