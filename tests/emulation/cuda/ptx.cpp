// The layouts are those of the PTX ISA's sections on ldmatrix and on the fragments of mma.m16n8k16, where a
// lane has groupID = lane / 4 and threadID_in_group = lane % 4.

#include "emulation/cuda/ptx.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "quant/dtype.h"

namespace temper::ptx {
namespace {

constexpr int kLanes = 32;

unsigned char* pointer_to(SharedAddress address) {
  return emulator::position().group_memory + address.offset;
}

struct MatrixLoad {
  SharedAddress row;
  unsigned result[4];
};

// Lanes 8i to 8i + 7 give the rows of matrix i. Each four consecutive lanes receive one row, or with .trans
// one column, two elements to a lane.
template <bool kTransposed>
void load_matrices(void* const* deposits, int /*lanes*/) {
  const auto lane_at = [&](int lane) -> MatrixLoad& { return *static_cast<MatrixLoad*>(deposits[lane]); };
  const unsigned char* memory = emulator::position().group_memory;
  for (int i = 0; i < 4; ++i) {
    uint16_t matrix[8][8];
    for (int row = 0; row < 8; ++row) {
      const unsigned char* from = memory + lane_at(8 * i + row).row.offset;
      emulator::check_group_access(from, 16, 16);
      std::memcpy(matrix[row], from, 16);
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto element = [&](int which) -> unsigned {
        const int along = lane % 4 * 2 + which;
        return kTransposed ? matrix[along][lane / 4] : matrix[lane / 4][along];
      };
      lane_at(lane).result[i] = element(0) | element(1) << 16;
    }
  }
}

void load_four(emulator::Model model, const FourResults<unsigned>& d, SharedAddress row) {
  MatrixLoad load{row, {}};
  emulator::collective(model, &load);
  d.x = load.result[0];
  d.y = load.result[1];
  d.z = load.result[2];
  d.w = load.result[3];
}

struct Fragments {
  Vector<unsigned, 4> a;
  Vector<unsigned, 2> b;
  Vector<float, 4> c;
};

// A register holds kEach elements: two of bf16 for m16n8k16, or four of e4m3 for m16n8k32.
template <int kEach>
float element_of(unsigned word, int i) {
  return kEach == 2 ? bf16_to_float(word >> 16 * i) : e4m3_to_float(word >> 8 * i);
}

template <int kEach>
void multiply_fragments(void* const* deposits, int /*lanes*/) {
  constexpr int kDepth = 8 * kEach;
  float a[16][kDepth];
  float b[kDepth][8];
  float c[16][8];
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto& own = *static_cast<const Fragments*>(deposits[lane]);
    const int group = lane / 4;
    for (int i = 0; i < kEach; ++i) {
      const int k = lane % 4 * kEach + i;
      for (int r = 0; r < 4; ++r)
        a[group + r % 2 * 8][k + r / 2 * kDepth / 2] = element_of<kEach>(own.a.at[r], i);
      for (int r = 0; r < 2; ++r) b[k + r * kDepth / 2][group] = element_of<kEach>(own.b.at[r], i);
    }
    for (int i = 0; i < 4; ++i) c[i < 2 ? group : group + 8][lane % 4 * 2 + (i & 1)] = own.c.at[i];
  }
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < kDepth; ++k) {
#pragma GCC unroll 1  // left as a loop, it is vectorised
      for (int col = 0; col < 8; ++col) c[row][col] += a[row][k] * b[k][col];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    auto& own = *static_cast<Fragments*>(deposits[lane]);
    for (int i = 0; i < 4; ++i) own.c.at[i] = c[i < 2 ? lane / 4 : lane / 4 + 8][lane % 4 * 2 + (i & 1)];
  }
}

void multiply(emulator::Model model, const FourResults<float>& d, Fragments own) {
  emulator::collective(model, &own);
  d.x = own.c.at[0];
  d.y = own.c.at[1];
  d.z = own.c.at[2];
  d.w = own.c.at[3];
}

// By search: the nearest code, and of two the even one.
unsigned to_e4m3(float value) {
  if (std::isnan(value)) return 0x7f;
  uint8_t code = 0;
  for (int step = 64; step > 0; step /= 2) {
    if (e4m3_to_float(code + step) <= std::abs(value)) code += step;
  }
  const float middle = (e4m3_to_float(code) + e4m3_to_float(code + 1)) / 2;  // NaN above the largest
  if (std::abs(value) > middle || (std::abs(value) == middle && code % 2 == 1)) ++code;
  return code | (std::signbit(value) ? 0x80U : 0U);
}

// A matrix descriptor with the 128-byte swizzle, as in the section on wgmma's matrices in shared memory.
struct Panels {
  uint64_t descriptor;
  bool k_first;

  float at(unsigned index, unsigned k) const {
    const auto field = [&](int shift) { return static_cast<unsigned>(descriptor >> shift & 0x3fff) * 16; };
    const unsigned row = k_first ? k : index, col = k_first ? index : k;
    const unsigned offset =
        field(0) + col / 64 * field(16) + row / 8 * field(32) + row % 8 * 128 + col % 64 * 2;
    uint16_t bits = 0;
    std::memcpy(&bits, pointer_to({offset ^ (offset >> 7 & 7) << 4}), 2);
    return bf16_to_float(bits);
  }
};

struct WideProduct {
  float* sums;
  unsigned columns;
  Panels b;
  std::optional<Panels> a_panel;  // unless `a` came in registers
  float a[2][16]{};               // the thread's rows, as they were at the start
};

// Of each thread of the group that is running. The last batch is the open one.
std::deque<std::vector<WideProduct>>& wide_batches() {
  thread_local std::map<unsigned, std::deque<std::vector<WideProduct>>> of_threads;
  return of_threads.try_emplace(emulator::position().index, 1).first->second;
}

unsigned wide_row(int slot) {
  const emulator::Position& thread = emulator::position();
  return thread.wave % 4 * 16 + thread.lane / 4 + 8 * slot;
}

void finish(const WideProduct& product) {
  for (unsigned k = 0; k < 16; ++k) {
    for (int slot = 0; product.a_panel && slot < 2; ++slot) {
      if (std::bit_cast<uint32_t>(product.a_panel->at(wide_row(slot), k)) !=
          std::bit_cast<uint32_t>(product.a[slot][k]))
        emulator::fault("has a factor of wgmma change while it is read");
    }
    for (unsigned pair = 0; pair < product.columns / 4; ++pair) {
      const float b = product.b.at(pair / 2 * 8 + emulator::position().lane % 4 * 2 + pair % 2, k);
      for (unsigned slot = 0; slot < 2; ++slot)
        product.sums[pair / 2 * 4 + 2 * slot + pair % 2] += product.a[slot][k] * b;
    }
  }
}

void check_form(std::initializer_list<int> scales, unsigned long descriptor) {
  if (std::ranges::count(scales, 1) != 3 || descriptor >> 62 != 1)
    emulator::fault("asks for a form of wgmma that has no model");
}

void start_product(float* sums, unsigned columns, Panels a, Panels b, std::initializer_list<int> scales) {
  for (const Panels& factor : {a, b}) check_form(scales, factor.descriptor);
  WideProduct product{sums, columns, b, a};
  for (int i = 0; i < 32; ++i) product.a[i / 16][i % 16] = a.at(wide_row(i / 16), i % 16);
  wide_batches().back().push_back(product);
}

struct WideFragment {
  Vector<unsigned, 4> a;
  WideProduct product;
};

// A warp's fragments are those of mma.m16n8k16, in which four lanes share two rows.
void gather_rows(void* const* deposits, int /*lanes*/) {
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 32; ++i) {
      const int slot = i / 16, k = i % 16;
      const auto& holder = *static_cast<const WideFragment*>(deposits[lane / 4 * 4 + k % 8 / 2]);
      static_cast<WideFragment*>(deposits[lane])->product.a[slot][k] =
          element_of<2>(holder.a.at[slot + k / 8 * 2], k % 2);
    }
  }
}

}  // namespace

void wgmma_mma_async_sync_aligned_m64n256k16_f32_bf16_bf16(WideResults<256> d, unsigned long a,
                                                           unsigned long b, int scale_d, int scale_a,
                                                           int scale_b, int transpose_a, int transpose_b) {
  start_product(d.at, 256, {a, transpose_a != 0}, {b, transpose_b != 0}, {scale_d, scale_a, scale_b});
}

void wgmma_mma_async_sync_aligned_m64n64k16_f32_bf16_bf16(WideResults<64> d, unsigned long a, unsigned long b,
                                                          int scale_d, int scale_a, int scale_b,
                                                          int transpose_a, int transpose_b) {
  start_product(d.at, 64, {a, transpose_a != 0}, {b, transpose_b != 0}, {scale_d, scale_a, scale_b});
}

void wgmma_mma_async_sync_aligned_m64n64k16_f32_bf16_bf16(WideResults<64> d, Vector<unsigned, 4> a,
                                                          unsigned long b, int scale_d, int scale_a,
                                                          int scale_b, int transpose_b) {
  check_form({scale_d, scale_a, scale_b}, b);
  WideFragment own{a, {d.at, 64, {b, transpose_b != 0}}};
  emulator::collective(gather_rows, &own);
  wide_batches().back().push_back(own.product);
}

void wgmma_commit_group_sync_aligned() { wide_batches().emplace_back(); }

void wgmma_wait_group_sync_aligned(unsigned pending) {
  for (auto& batches = wide_batches(); batches.size() > pending + 1; batches.pop_front()) {
    for (const WideProduct& product : batches.front()) finish(product);
  }
}

void ex2_approx_ftz_f32(float& d, float a) { d = a < -126 ? 0 : std::exp2(a); }

void rcp_approx_ftz_f32(float& d, float a) { d = std::abs(a) > 0x1p126F ? std::copysign(0.0F, a) : 1 / a; }

// A source register that is wider than its type is cut.
void cvt_f32_f16(float& d, unsigned a) { d = f16_to_float(static_cast<uint16_t>(a)); }

// `a` goes to the upper half.
void cvt_rn_bf16x2_f32(unsigned& d, float a, float b) {
  const auto convert = [](float x) -> unsigned { return std::isnan(x) ? 0x7fff : float_to_bf16(x); };
  d = convert(a) << 16 | convert(b);
}

void cp_async_cg_shared_global(SharedAddress to, GlobalAddress from, unsigned size, unsigned source_size) {
  if (size != 16) emulator::fault("asks cp.async.cg for %u bytes, but it copies only 16", size);
  emulator::start_copy(pointer_to(to), from.pointer, source_size, size);
}

void cp_async_commit_group() { emulator::close_batch(); }
void cp_async_wait_group(unsigned pending) { emulator::wait_for_batches(pending); }

void ldmatrix_sync_aligned_m8n8_x4_shared_b16(const FourResults<unsigned>& d, SharedAddress row) {
  load_four(load_matrices<false>, d, row);
}

void ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16(const FourResults<unsigned>& d, SharedAddress row) {
  load_four(load_matrices<true>, d, row);
}

void mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32(const FourResults<float>& d, Vector<unsigned, 4> a,
                                                         Vector<unsigned, 2> b, Vector<float, 4> c) {
  multiply(multiply_fragments<2>, d, {a, b, c});
}

void mma_sync_aligned_m16n8k32_row_col_f32_e4m3_e4m3_f32(const FourResults<float>& d, Vector<unsigned, 4> a,
                                                         Vector<unsigned, 2> b, Vector<float, 4> c) {
  multiply(multiply_fragments<4>, d, {a, b, c});
}

// `a` goes to the upper half.
void cvt_rn_satfinite_e4m3x2_f32(unsigned short& d, float a, float b) { d = to_e4m3(a) << 8 | to_e4m3(b); }

}  // namespace temper::ptx
