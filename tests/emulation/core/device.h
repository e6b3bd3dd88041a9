#pragma once

// For a function that stops the thread: calls of it from different places stay different calls.
#ifdef __clang__
#define EMULATOR_UNMERGED __attribute__((nomerge))
#else
#define EMULATOR_UNMERGED
#endif

// What an emulated kernel can call. Each vendor's prefix header builds that vendor's built-ins on this. It is
// compiled with every kernel, so it is C++14 and includes nothing.
namespace temper {
namespace emulator {

struct Position {
  unsigned index;  // in the group, which has one dimension
  unsigned lane, wave;
  unsigned group_threads, wave_lanes;
  unsigned group[3], grid[3];
  unsigned char* group_memory;  // aligned to 16 bytes, NaN at the start, and followed by a guard page
  unsigned group_bytes;
};

const Position& position();  // of the calling thread

// Every thread of the group must reach the same call, by the same chain of calls.
EMULATOR_UNMERGED void group_barrier();

// Every lane of the wave must reach the same call. `model` then runs once, with each lane's `deposit`, where
// it finds the lane's inputs and leaves its results. Models belong in a library, where they are optimised and
// compiled only once.
using Model = void (*)(void* const* deposits, int lanes);
EMULATOR_UNMERGED void collective(Model model, void* deposit);

// A collective that gives the `value` of lane `source`.
EMULATOR_UNMERGED unsigned shuffle(unsigned value, int source);

// Starts to fill `size` bytes of group memory with `bytes` from `from`, then zeros. The destination is NaN
// until the thread has closed the copy's batch and waited for it.
void start_copy(void* to, const void* from, unsigned bytes, unsigned size);
void close_batch();
void wait_for_batches(unsigned left_pending);

// Ends the launch, from a kernel or a model. The format is printf's.
[[noreturn]] void fault(const char* format, ...) __attribute__((format(printf, 1, 2)));

// A fault unless these bytes lie in group memory and start on a multiple of `alignment`, a power of two.
void check_group_access(const void* address, unsigned long bytes, unsigned alignment);

// compile() puts this in place of each cast that is dereferenced at once, since clang's own check of
// alignment misses the copying of a struct.
template <class Pointer, class From>
Pointer aligned_cast(From* from) {
  const auto to = (Pointer)from;
  if (reinterpret_cast<unsigned long>(from) % alignof(decltype(*to)) != 0) __builtin_trap();
  return to;
}

struct Parameter {
  unsigned size;
  bool is_pointer;
};

// How the host calls a kernel whose signature it does not know.
struct EntryPoint {
  const char* name;
  void (*call)(void* const* arguments);  // each points at a parameter's value
  int max_threads;
  int parameter_count;
  Parameter parameters[32];
};

template <class T>
struct Passed {
  static constexpr Parameter describe() { return {sizeof(T), false}; }
  static T read(void* from) {
    T value;
    __builtin_memcpy(static_cast<void*>(&value), from, sizeof(T));
    return value;
  }
};

template <class T>
struct Passed<T*> {
  static constexpr Parameter describe() { return {sizeof(void*), true}; }
  static T* read(void* from) { return *static_cast<T**>(from); }
};

// A reference, as Metal's `constant Params&`, is bound to the bytes given.
template <class T>
struct Passed<T&> {
  static constexpr Parameter describe() { return {sizeof(T), false}; }
  static T& read(void* from) { return *static_cast<T*>(from); }
};

template <class Function, Function* kFunction>
struct Caller;

template <class... Types, void (*kFunction)(Types...)>
struct Caller<void(Types...), kFunction> {
  template <class T, T... kIndices>
  struct Over {
    static void call(void* const* arguments) { kFunction(Passed<Types>::read(arguments[kIndices])...); }
  };

  static constexpr EntryPoint describe(const char* name, int max_threads) {
#ifdef __clang__
    using Indexed = __make_integer_seq<Over, int, sizeof...(Types)>;
#else
    using Indexed = Over<int, __integer_pack(int(sizeof...(Types)))...>;
#endif
    return {name, &Indexed::call, max_threads, sizeof...(Types), {Passed<Types>::describe()...}};
  }
};

}  // namespace emulator
}  // namespace temper

// Lets Module::entry_point find the function `name`, which must have been declared.
#define EMULATOR_ENTRY_POINT(name, max_threads) EMULATOR_ENTRY_POINT_EXPANDED(name, max_threads)
#define EMULATOR_ENTRY_POINT_EXPANDED(name, max_threads)               \
  extern "C" const ::temper::emulator::EntryPoint entry_point_##name = \
      ::temper::emulator::Caller<decltype(name), name>::describe(#name, max_threads);
