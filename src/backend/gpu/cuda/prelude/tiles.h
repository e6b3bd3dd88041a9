#pragma once

// 16x16 tiles as two mma.sync.m16n8k16, for sm_80 and later. A tile is four 8x8 quarters, and in each of them
// lane l holds row l / 4, columns 2 * (l % 4) and the next. Tiles of 8 rows only waste the lower quarters:
// they are here so that Apple's shapes can run on a real GPU.

enum { kLaneRows = TILE_ROWS / 8 };

// Quarters in the order: top left, bottom left, top right, bottom right.
struct TileA {
  unsigned pair[4];
};
// Quarters of the [n, k] matrix in the order: top left, top right, bottom left, bottom right.
struct TileB {
  unsigned pair[4];
};
// Quarters in the order of TileA.
struct TileC {
  float value[4 * kLaneRows];
};

FUNCTION int slot_of(int element) { return element / 2 % kLaneRows; }
FUNCTION int row_of(int lane, int slot) { return lane / 4 + 8 * slot; }
FUNCTION int column_of(int lane, int element) {
  return element / (2 * kLaneRows) * 8 + lane % 4 * 2 + element % 2;
}

FUNCTION float row_maximum(float x) {
  x = maximum(x, shuffle_xor(x, 1));
  return maximum(x, shuffle_xor(x, 2));
}

FUNCTION float row_sum(float x) {
  x += shuffle_xor(x, 1);
  return x + shuffle_xor(x, 2);
}

// Padding would put every other row off the 32 bytes of a sector, which cp.async then fetches twice.
#define HAS_SWIZZLE 1

// Lanes 8q to 8q + 7 give the addresses of the eight rows of quarter q. In a swizzled block, tile_at() has
// brought each lane to its row's two chunks, which an odd row has the other way round.
FUNCTION int side_of(int side, int stride, int lane) {
  return 8 * (stride % 64 == 0 ? side ^ lane % 2 : side);
}

FUNCTION const bf16* down_first(const bf16* from, int stride, int lane) {
  return from + lane % 16 * stride + side_of(lane / 16, stride, lane);
}

FUNCTION const bf16* across_first(const bf16* from, int stride, int lane) {
  return from + (lane % 8 + lane / 16 * 8) * stride + side_of(lane / 8 % 2, stride, lane);
}

template <typename Tile>
FUNCTION Tile load_quarters(const bf16* row) {
  Tile tile;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(tile.pair[0]), "=r"(tile.pair[1]), "=r"(tile.pair[2]), "=r"(tile.pair[3])
               : "r"(group_address(row))
               : "memory");
  return tile;
}

template <typename Tile>
FUNCTION Tile load_quarters_transposed(const bf16* row) {
  Tile tile;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(tile.pair[0]), "=r"(tile.pair[1]), "=r"(tile.pair[2]), "=r"(tile.pair[3])
               : "r"(group_address(row))
               : "memory");
  return tile;
}

FUNCTION TileA load_a_mk(const bf16* from, int stride, int lane) {
  return load_quarters<TileA>(down_first(from, stride, TILE_ROWS == 8 ? lane & ~8 : lane));
}

FUNCTION TileA load_a_km(const bf16* from, int stride, int lane) {
  return load_quarters_transposed<TileA>(across_first(from, stride, lane));
}

FUNCTION TileB load_b_nk(const bf16* from, int stride, int lane) {
  return load_quarters<TileB>(across_first(from, stride, lane));
}

FUNCTION TileB load_b_kn(const bf16* from, int stride, int lane) {
  return load_quarters_transposed<TileB>(down_first(from, stride, lane));
}

FUNCTION TileA to_operand(const TileC& c, int /*lane*/) {
  TileA a;
  UNROLL for (int i = 0; i < 4; ++i) {
    const int first = i * kLaneRows / 2 * 2;
    a.pair[i] = pack_bf16(c.value[first], c.value[first + 1]);
  }
  return a;
}

FUNCTION int thin_column_of(int lane) { return lane / 4; }

FUNCTION TileA pairs_as_a(const unsigned* pairs, int /*lane*/) {
  return {{pairs[0], pairs[1], pairs[2], pairs[3]}};
}

// The second instruction's results go unused, so the compiler drops it.
FUNCTION TileB pairs_as_thin_b(const unsigned* pairs, int /*lane*/) { return {{pairs[0], pairs[1], 0U, 0U}}; }

FUNCTION void multiply_add(TileC& c, const TileA& a, const TileB& b) {
  UNROLL for (int side = 0; side < 2; ++side) {
    float unused[2] = {};
    float* upper = c.value + 2 * kLaneRows * side;
    float* lower = TILE_ROWS == 8 ? unused : upper + 2;
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
        : "r"(a.pair[0]), "r"(a.pair[1]), "r"(a.pair[2]), "r"(a.pair[3]), "r"(b.pair[2 * side]),
          "r"(b.pair[2 * side + 1]));
  }
}

#if __CUDA_ARCH__ >= 890
enum { kFp8Factor = 1 };

FUNCTION void multiply_add_fp8(TileC& c, const TileA& a, const TileB& b) {
  UNROLL for (int side = 0; side < 2; ++side) {
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c.value[4 * side]), "+f"(c.value[4 * side + 1]), "+f"(c.value[4 * side + 2]),
          "+f"(c.value[4 * side + 3])
        : "r"(a.pair[0]), "r"(a.pair[1]), "r"(a.pair[2]), "r"(a.pair[3]), "r"(b.pair[2 * side]),
          "r"(b.pair[2 * side + 1]));
  }
}
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

#define HAS_WARPGROUPS 1
enum { kPanelSide = 64 };

struct WideSums {
  float value[128];
};

// The 128-byte swizzle.
FUNCTION int place_in_panel(int row, int col) { return row * kPanelSide + (col ^ (row % 8 * 8)); }

// In units of 16 bytes: the address, the way to the next panel and the way to the next eight rows.
FUNCTION unsigned long matrix_descriptor(const bf16* panel, int offset) {
  return (group_address(panel) / 16 + offset / 8 + (512U << 16)) | 64UL << 32 | 1UL << 62;
}

// Keeps the compiler from moving other uses of the sums past this point.
FUNCTION void pin(WideSums& sums) {
  UNROLL for (int i = 0; i < 128; ++i) asm volatile("" : "+f"(sums.value[i]) : : "memory");
}

FUNCTION void publish_copies() { asm volatile("fence.proxy.async.shared::cta;" : : : "memory"); }

FUNCTION void begin_products() { asm volatile("wgmma.fence.sync.aligned;" : : : "memory"); }

FUNCTION void begin_products(WideSums& sums) {
  pin(sums);
  begin_products();
}

FUNCTION void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory"); }

template <int kPending>
FUNCTION void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(kPending) : "memory");
}

template <int kPending>
FUNCTION void wait_for_products(WideSums& sums) {
  wait_for_products<kPending>();
  pin(sums);
}

template <bool kKFirst>
FUNCTION void multiply_panels(WideSums& sums, const bf16* a, const bf16* b, int k) {
  float* const d = sums.value;
  // clang-format off
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, "
      "%21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, "
      "%40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, "
      "%59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, "
      "%78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, "
      "%97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, "
      "%114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127}, "
      "%128, %129, 1, 1, 1, 0, %130;"
      :
        "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]),
        "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]),
        "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]),
        "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]),
        "+f"(d[29]), "+f"(d[30]), "+f"(d[31]), "+f"(d[32]), "+f"(d[33]), "+f"(d[34]), "+f"(d[35]),
        "+f"(d[36]), "+f"(d[37]), "+f"(d[38]), "+f"(d[39]), "+f"(d[40]), "+f"(d[41]), "+f"(d[42]),
        "+f"(d[43]), "+f"(d[44]), "+f"(d[45]), "+f"(d[46]), "+f"(d[47]), "+f"(d[48]), "+f"(d[49]),
        "+f"(d[50]), "+f"(d[51]), "+f"(d[52]), "+f"(d[53]), "+f"(d[54]), "+f"(d[55]), "+f"(d[56]),
        "+f"(d[57]), "+f"(d[58]), "+f"(d[59]), "+f"(d[60]), "+f"(d[61]), "+f"(d[62]), "+f"(d[63]),
        "+f"(d[64]), "+f"(d[65]), "+f"(d[66]), "+f"(d[67]), "+f"(d[68]), "+f"(d[69]), "+f"(d[70]),
        "+f"(d[71]), "+f"(d[72]), "+f"(d[73]), "+f"(d[74]), "+f"(d[75]), "+f"(d[76]), "+f"(d[77]),
        "+f"(d[78]), "+f"(d[79]), "+f"(d[80]), "+f"(d[81]), "+f"(d[82]), "+f"(d[83]), "+f"(d[84]),
        "+f"(d[85]), "+f"(d[86]), "+f"(d[87]), "+f"(d[88]), "+f"(d[89]), "+f"(d[90]), "+f"(d[91]),
        "+f"(d[92]), "+f"(d[93]), "+f"(d[94]), "+f"(d[95]), "+f"(d[96]), "+f"(d[97]), "+f"(d[98]),
        "+f"(d[99]), "+f"(d[100]), "+f"(d[101]), "+f"(d[102]), "+f"(d[103]), "+f"(d[104]), "+f"(d[105]),
        "+f"(d[106]), "+f"(d[107]), "+f"(d[108]), "+f"(d[109]), "+f"(d[110]), "+f"(d[111]), "+f"(d[112]),
        "+f"(d[113]), "+f"(d[114]), "+f"(d[115]), "+f"(d[116]), "+f"(d[117]), "+f"(d[118]), "+f"(d[119]),
        "+f"(d[120]), "+f"(d[121]), "+f"(d[122]), "+f"(d[123]), "+f"(d[124]), "+f"(d[125]), "+f"(d[126]),
        "+f"(d[127])
      : "l"(matrix_descriptor(a, k)), "l"(matrix_descriptor(b, kKFirst ? k * kPanelSide : k)), "n"(int(kKFirst)));
  // clang-format on
}

// The same for a result of 64 columns, which is four tiles in each wave.
FUNCTION void pin(TileC* sums) {
  UNROLL for (int i = 0; i < 32; ++i) asm volatile("" : "+f"(sums[i / 8].value[i % 8]) : : "memory");
}

// clang-format off
FUNCTION void multiply_panels(TileC* c, const bf16* a, const bf16* b, int k) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, "
      "%21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, %32, %33, 1, 1, 1, 0, 0;"
      : "+f"(c[0].value[0]), "+f"(c[0].value[1]), "+f"(c[0].value[2]), "+f"(c[0].value[3]),
        "+f"(c[0].value[4]), "+f"(c[0].value[5]), "+f"(c[0].value[6]), "+f"(c[0].value[7]),
        "+f"(c[1].value[0]), "+f"(c[1].value[1]), "+f"(c[1].value[2]), "+f"(c[1].value[3]),
        "+f"(c[1].value[4]), "+f"(c[1].value[5]), "+f"(c[1].value[6]), "+f"(c[1].value[7]),
        "+f"(c[2].value[0]), "+f"(c[2].value[1]), "+f"(c[2].value[2]), "+f"(c[2].value[3]),
        "+f"(c[2].value[4]), "+f"(c[2].value[5]), "+f"(c[2].value[6]), "+f"(c[2].value[7]),
        "+f"(c[3].value[0]), "+f"(c[3].value[1]), "+f"(c[3].value[2]), "+f"(c[3].value[3]),
        "+f"(c[3].value[4]), "+f"(c[3].value[5]), "+f"(c[3].value[6]), "+f"(c[3].value[7])
      : "l"(matrix_descriptor(a, k)), "l"(matrix_descriptor(b, k)));
}

FUNCTION void multiply_by_panel(TileC* c, const TileA& a, const bf16* b, int k) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, "
      "%21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
      : "+f"(c[0].value[0]), "+f"(c[0].value[1]), "+f"(c[0].value[2]), "+f"(c[0].value[3]),
        "+f"(c[0].value[4]), "+f"(c[0].value[5]), "+f"(c[0].value[6]), "+f"(c[0].value[7]),
        "+f"(c[1].value[0]), "+f"(c[1].value[1]), "+f"(c[1].value[2]), "+f"(c[1].value[3]),
        "+f"(c[1].value[4]), "+f"(c[1].value[5]), "+f"(c[1].value[6]), "+f"(c[1].value[7]),
        "+f"(c[2].value[0]), "+f"(c[2].value[1]), "+f"(c[2].value[2]), "+f"(c[2].value[3]),
        "+f"(c[2].value[4]), "+f"(c[2].value[5]), "+f"(c[2].value[6]), "+f"(c[2].value[7]),
        "+f"(c[3].value[0]), "+f"(c[3].value[1]), "+f"(c[3].value[2]), "+f"(c[3].value[3]),
        "+f"(c[3].value[4]), "+f"(c[3].value[5]), "+f"(c[3].value[6]), "+f"(c[3].value[7])
      : "r"(a.pair[0]), "r"(a.pair[1]), "r"(a.pair[2]), "r"(a.pair[3]), "l"(matrix_descriptor(b, k * kPanelSide)));
}
// clang-format on

#endif
