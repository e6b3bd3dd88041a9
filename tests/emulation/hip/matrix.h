#pragma once

// Models of the matrix instructions, for emulator::collective. Kernels include this, so it is C++14.
namespace temper {
namespace amdgcn {

// A lane's registers for D = A B + C. An instruction uses the first few of each, and leaves D in `c`.
struct MatrixRegisters {
  unsigned short a[16], b[16];
  float c[8];
};

void mfma_16x16x8(void* const* deposits, int lanes);
void mfma_16x16x16(void* const* deposits, int lanes);
void mfma_16x16x32(void* const* deposits, int lanes);
void mfma_16x16x32_fp8(void* const* deposits, int lanes);
void wmma_gfx12_fp8(void* const* deposits, int lanes);
void wmma_gfx11(void* const* deposits, int lanes);
void wmma_gfx12(void* const* deposits, int lanes);

}  // namespace amdgcn
}  // namespace temper
