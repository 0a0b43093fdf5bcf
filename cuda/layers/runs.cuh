// Pieces of a row, which one thread holds in registers.
#pragma once
#include "block.cuh"

// Run number `item` of COUNT, when MAPS maps shaped like those of M are cut into runs of RUN.
// Neighbouring items are neighbouring rows, which an odd pitch puts in other banks, or with
// MAPS_ADJACENT the same row of neighbouring maps.
template <class M, int RUN, int MAPS = M::MAPS, bool MAPS_ADJACENT = false> struct Run {
    static constexpr int PER_ROW = ceil_div(M::WIDTH, RUN), COUNT = MAPS * M::HEIGHT * PER_ROW;
    static constexpr bool RAGGED = M::WIDTH % RUN != 0;
    const int map, row, column;

    __device__ __forceinline__ Run(unsigned item)
        : map(item / (MAPS_ADJACENT ? 1 : M::HEIGHT) % MAPS),
          row(item / (MAPS_ADJACENT ? MAPS : 1) % M::HEIGHT),
          column(PER_ROW > 1 ? item / (M::HEIGHT * MAPS) * RUN : 0) {}

    __device__ __forceinline__ bool has(int t) const { return !RAGGED || column + t < M::WIDTH; }
    __device__ __forceinline__ int index(int t) const { return M::index(map, row, column + t); }
};

// N values of a row of M. If CHECKED, those outside the map are zero.
template <class M, int N, bool CHECKED = false> struct Span {
    float at[N];

    __device__ __forceinline__ Span(const Block& block, int map, int row, int column) {
        const float* values = M::in(block) + M::index(map, row, column);
#pragma unroll
        for (int n = 0; n < N; n++)
            at[n] = !CHECKED || within(column + n, M::WIDTH) ? values[n] : 0.0f;
    }
};
