// The layouts are those that AMD's matrix instruction calculator gives. In all of them, lane l has values of
// A[l % 16][k], B[k][l % 16] and C[row][l % 16]. They differ in the k and the row of a lane's element e,
// which also depend on g = l / 16.

#include "emulation/hip/matrix.h"

#include <cmath>
#include <cstring>

#include "emulation/core/device.h"
#include "quant/dtype.h"

namespace temper::amdgcn {
namespace {

float bf16_at(const unsigned short* registers, int e) { return bf16_to_float(registers[e]); }
uint8_t byte_at(const unsigned short* registers, int e) { return registers[e / 2] >> e % 2 * 8; }
float e4m3_at(const unsigned short* registers, int e) { return e4m3_to_float(byte_at(registers, e)); }

// CDNA 3's E4M3 has a bias of 8, and its only NaN in the place of -0.
float fnuz_at(const unsigned short* registers, int e) {
  const uint8_t code = byte_at(registers, e);
  if (code == 0x80) return NAN;
  return is_e4m3_nan(code) ? (code < 0x80 ? 240.0F : -240.0F) : e4m3_to_float(code) / 2;
}

struct Layout {
  int lanes;
  int depth;   // of the product
  int inputs;  // in each lane, of each factor
  int (*k)(int g, int e);
  int (*row)(int g, int e);
  float (*input)(const unsigned short* registers, int e) = bf16_at;
};

constexpr Layout kMfma8{64, 8, 2, [](int g, int e) { return 2 * g + e; },
                        [](int g, int e) { return 4 * g + e; }};
constexpr Layout kMfma16{64, 16, 4, [](int g, int e) { return 4 * g + e; },
                         [](int g, int e) { return 4 * g + e; }};
constexpr Layout kWmma11{32, 16, 16, [](int, int e) { return e; }, [](int g, int e) { return 2 * e + g; }};
constexpr Layout kWmma12{32, 16, 8, [](int g, int e) { return e / 4 * 8 + 4 * g + e % 4; },
                         [](int g, int e) { return 8 * g + e; }};

constexpr Layout kMfma32{64, 32, 8, [](int g, int e) { return 8 * g + e; }, kMfma16.row};
constexpr Layout kMfmaFp8{64, 32, 8, kMfma32.k, kMfma16.row, fnuz_at};
constexpr Layout kWmmaFp8{32, 16, 8, [](int g, int e) { return 8 * g + e; }, kWmma12.row, e4m3_at};

MatrixRegisters& registers_of(void* const* deposits, int lane) {
  return *static_cast<MatrixRegisters*>(deposits[lane]);
}

template <const Layout& kLayout>
void multiply(void* const* deposits, int lanes) {
  if (lanes != kLayout.lanes) emulator::fault("runs an instruction for %d lanes on %d", kLayout.lanes, lanes);
  float a[16][32];
  float b[32][16];
  for (int lane = 0; lane < kLayout.lanes; ++lane) {
    const MatrixRegisters& own = registers_of(deposits, lane);
    for (int e = 0; e < kLayout.inputs; ++e) {
      a[lane % 16][kLayout.k(lane / 16, e)] = kLayout.input(own.a, e);
      b[kLayout.k(lane / 16, e)][lane % 16] = kLayout.input(own.b, e);
    }
  }
  float product[16][16] = {};
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < kLayout.depth; ++k) {
      for (int column = 0; column < 16; ++column) product[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < kLayout.lanes; ++lane) {
    for (int e = 0; e < 256 / kLayout.lanes; ++e)
      registers_of(deposits, lane).c[e] += product[kLayout.row(lane / 16, e)][lane % 16];
  }
}

}  // namespace

void mfma_16x16x8(void* const* deposits, int lanes) { multiply<kMfma8>(deposits, lanes); }
void mfma_16x16x16(void* const* deposits, int lanes) { multiply<kMfma16>(deposits, lanes); }
void mfma_16x16x32(void* const* deposits, int lanes) { multiply<kMfma32>(deposits, lanes); }
void mfma_16x16x32_fp8(void* const* deposits, int lanes) { multiply<kMfmaFp8>(deposits, lanes); }
void wmma_gfx12_fp8(void* const* deposits, int lanes) { multiply<kWmmaFp8>(deposits, lanes); }
void wmma_gfx12(void* const* deposits, int lanes) { multiply<kWmma12>(deposits, lanes); }

void wmma_gfx11(void* const* deposits, int lanes) {
  for (int lane = 16; lane < lanes; ++lane) {
    const MatrixRegisters& own = registers_of(deposits, lane);
    const MatrixRegisters& twin = registers_of(deposits, lane % 16);
    if (std::memcmp(own.a, twin.a, sizeof(own.a)) != 0 || std::memcmp(own.b, twin.b, sizeof(own.b)) != 0)
      emulator::fault("is in a WMMA where lane %d does not repeat the factors of lane %d", lane, lane % 16);
  }
  multiply<kWmma11>(deposits, lanes);
}

}  // namespace temper::amdgcn
