// Which maps a sliding window connects, and where it goes.
#pragma once
#include "block.cuh"

// A link is one kernel, from a source map to a target map. The links of a target are consecutive,
// from first(target). Those of a source are reader(n), for consecutive n from first_reader(source).
template <int SOURCES, int TARGETS> struct AllLinks {
    static constexpr int COUNT = SOURCES * TARGETS;
    static constexpr int first(int target) { return target * SOURCES; }
    static constexpr int source(int link) { return link % SOURCES; }
    static constexpr int target(int link) { return link / SOURCES; }
    static constexpr int first_reader(int source) { return source * TARGETS; }
    static constexpr int reader(int n) { return n % TARGETS * SOURCES + n / TARGETS; }
};

// LISTS holds the values of source, target, reader, first and first_reader, one after the other.
template <int TARGETS, int COUNT_, const int* LISTS> struct Table {
    static constexpr int COUNT = COUNT_;
    static __device__ __forceinline__ int source(int link) { return LISTS[link]; }
    static __device__ __forceinline__ int target(int link) { return LISTS[COUNT + link]; }
    static __device__ __forceinline__ int reader(int n) { return LISTS[2 * COUNT + n]; }
    static __device__ __forceinline__ int first(int target) { return LISTS[3 * COUNT + target]; }
    static __device__ __forceinline__ int first_reader(int source) {
        return LISTS[3 * COUNT + TARGETS + 1 + source];
    }
};

// One axis of a window of SIZE taps, with BEFORE zeros ahead of the INPUTS inputs.
template <int INPUTS, int OUTPUTS, int SIZE_, int STRIDE_, int BEFORE_> struct Axis {
    static constexpr int SIZE = SIZE_, STRIDE = STRIDE_, BEFORE = BEFORE_;

    static constexpr int input(int output, int tap) { return output * STRIDE + tap - BEFORE; }

    // Whether the windows of the first `outputs` positions reach into the padding.
    static constexpr bool overhangs(int outputs) {
        return BEFORE > 0 || input(outputs - 1, SIZE - 1) >= INPUTS;
    }
    static constexpr bool is_padding(int input) {
        return overhangs(OUTPUTS) && !within(input, INPUTS);
    }

    // An input can meet only every STRIDE-th tap, and so at most COVERS windows.
    static constexpr int COVERS = ceil_div(SIZE, STRIDE);
    static constexpr int tap(int input, int n) { return (input + BEFORE) % STRIDE + n * STRIDE; }

    // The output that sees an input through a tap, or -1.
    static constexpr int output(int input, int tap) {
        const int start = input + BEFORE - tap;
        return within(start, OUTPUTS * STRIDE) && start % STRIDE == 0 ? start / STRIDE : -1;
    }
};
