// From a stored sample to the network's input: warp it, scale it, change its tone, then pad it.
#pragma once
#include "block.cuh"

// The value between the points of a HEIGHT x WIDTH grid. A place outside it moves to the edge.
template <int HEIGHT, int WIDTH, class Value>
__device__ __forceinline__ float bilinear(const Value* grid, float row, float column) {
    row = fminf(fmaxf(row, 0.0f), HEIGHT - 1.0f);
    column = fminf(fmaxf(column, 0.0f), WIDTH - 1.0f);
    const int top = row, left = column;
    const int bottom = min(top + 1, HEIGHT - 1), right = min(left + 1, WIDTH - 1);
    auto blend = [](float a, float b, float share) { return a + share * (b - a); };
    auto along = [&](int r) {
        return blend(grid[r * WIDTH + left], grid[r * WIDTH + right], column - left);
    };
    return blend(along(top), along(bottom), row - top);
}

// Samples of HEIGHT x WIDTH maps go in the middle of Input. A warp is (2, TERMS) numbers: three
// affine terms, GRID x GRID control points and, if TONED, a gain above a lift.
template <class Input, class Stored, int HEIGHT, int WIDTH, int TERMS, int GRID, bool TONED>
struct InputTransform {
    static constexpr int TOP = (Input::HEIGHT - HEIGHT) / 2, LEFT = (Input::WIDTH - WIDTH) / 2;
    static constexpr int WARP_FLOATS = 2 * TERMS;

    // How far along one axis a pixel looks for its value.
    static __device__ __forceinline__ float shift(const float* terms, int row, int column) {
        float by = terms[0] + terms[1] * (row - (HEIGHT - 1) / 2.0f) +
                   terms[2] * (column - (WIDTH - 1) / 2.0f);
        if constexpr (GRID > 0) {
            constexpr float DOWN = (GRID - 1.0f) / (HEIGHT > 1 ? HEIGHT - 1 : 1);
            constexpr float ACROSS = (GRID - 1.0f) / (WIDTH > 1 ? WIDTH - 1 : 1);
            by += bilinear<GRID, GRID>(terms + 3, row * DOWN, column * ACROSS);
        }
        return by;
    }

    static __device__ __forceinline__ float pixel(const Stored* map, const float* warp, int row,
                                                  int column) {
        if constexpr (TERMS > 0)
            return bilinear<HEIGHT, WIDTH>(map, row + shift(warp, row, column),
                                           column + shift(warp + TERMS, row, column));
        else
            return map[row * WIDTH + column];
    }

    static __device__ __forceinline__ void take(const Block& block, const void* data, size_t sample,
                                                const float* warp, float scale, float offset) {
        const Stored* maps = (const Stored*)data + sample * (Input::MAPS * HEIGHT * WIDTH);
        for_each<Input::UNITS>([&](int unit) {
            const int map = unit / (Input::HEIGHT * Input::WIDTH);
            const int row = unit / Input::WIDTH % Input::HEIGHT, column = unit % Input::WIDTH;
            float x = offset;
            if (within(row - TOP, HEIGHT) && within(column - LEFT, WIDTH)) {
                x += scale * pixel(maps + map * HEIGHT * WIDTH, warp, row - TOP, column - LEFT);
                if constexpr (TONED) x = x * (1.0f + warp[TERMS - 1]) + warp[2 * TERMS - 1];
            }
            Input::activate(block, Input::index(map, row, column), x);
        });
        __syncthreads();
    }
};
