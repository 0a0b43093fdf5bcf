// The convolution. Shared memory feeds one value for every four multiply-adds that a
// multiprocessor can do, so each pass holds a run of a row in registers and slides the kernel's
// row along it.
#pragma once
#include "layers/layer.cuh"
#include "layers/runs.cuh"
#include "layers/window.cuh"

// A thread takes RUN columns at a time, and PARTS lanes share the terms of its SUMS sums.
// The threads left over do the Overlapped work: see overlap.cuh.
template <int RUN_, int PARTS_, int SUMS_, class Overlapped_> struct Tiling {
    static constexpr int RUN = RUN_, PARTS = PARTS_, SUMS = SUMS_;
    using Overlapped = Overlapped_;
};

// The kernels start at weight START, link after link, and the biases follow them.
template <class In, class Out, class Links, class Down, class Across, int START, class Forward,
          class ByInput, class ByWeight>
struct Convolution : Layer {
    static constexpr int AREA = Down::SIZE * Across::SIZE, STRIDE = Across::STRIDE;
    static constexpr int BIASES = START + Links::COUNT * AREA;

    static constexpr int rows_unrolled(int run) { return AREA * run <= 400 ? Down::SIZE : 1; }

    static __device__ __forceinline__ const float* weights(const Block& block) {
        return block.weight<0, SUMMED>(0);
    }

    // The inputs that RUN outputs from `column` on see through WIDTH taps from `tap` on.
    template <int RUN, int WIDTH>
    static __device__ __forceinline__ auto inputs(const Block& block, int link, int row, int column,
                                                  int tap) {
        constexpr bool CHECKED = Across::overhangs(ceil_div(Out::WIDTH, RUN) * RUN);
        return Span<In, (RUN - 1) * STRIDE + WIDTH, CHECKED>(block, Links::source(link), row,
                                                             Across::input(column, tap));
    }

    static __device__ __forceinline__ void forward(const Block& block) {
        constexpr int RUN = Forward::RUN, PARTS = Forward::PARTS;
        using Outputs = Run<Out, RUN>;
        sum_each<Outputs::COUNT, PARTS, RUN>(
            [&](Outputs run, int part, float* y) {
                const int last = Links::first(run.map + 1);
                const float bias = part == 0 ? weights(block)[BIASES + run.map] : 0.0f;
#pragma unroll
                for (int t = 0; t < RUN; t++) y[t] = bias;
#pragma unroll 1
                for (int link = Links::first(run.map) + part; link < last; link += PARTS) {
#pragma unroll(rows_unrolled(RUN))
                    for (int i = 0; i < Down::SIZE; i++) {
                        const int row = Down::input(run.row, i);
                        if (Down::is_padding(row)) continue;
                        const auto x = inputs<RUN, Across::SIZE>(block, link, row, run.column, 0);
                        const float* w = weights(block) + START + link * AREA + i * Across::SIZE;
#pragma unroll
                        for (int j = 0; j < Across::SIZE; j++)
#pragma unroll
                            for (int t = 0; t < RUN; t++) y[t] += w[j] * x.at[t * STRIDE + j];
                    }
                }
            },
            [&](Outputs run, int t, float y) {
                if (run.has(t)) Out::activate(block, run.index(t), y);
            });
        Forward::Overlapped::run(block);
    }

    // An item is TAPS weights: a kernel, one of its rows, or a piece of a row. Its parts share out
    // the runs of the output map. One more sum, of the deltas, is the bias's gradient.
    static __device__ __forceinline__ void weight_gradient(const Block& block) {
        constexpr int RUN = ByWeight::RUN, PARTS = ByWeight::PARTS;
        constexpr int TAPS = ByWeight::SUMS - 1, PER_LINK = AREA / TAPS;
        constexpr int WIDTH = TAPS < Across::SIZE ? TAPS : Across::SIZE, HEIGHT = TAPS / WIDTH;
        using Outputs = Run<Out, RUN, 1>;
        using Deltas = Span<Out, RUN, Outputs::RAGGED>;
        sum_each<Links::COUNT * PER_LINK, PARTS, TAPS + 1>(
            [&](int item, int part, float* sums) {
                const int link = item / PER_LINK, map = Links::target(link);
                const int top = item % PER_LINK * TAPS / Across::SIZE;
                const int left = item % (Across::SIZE / WIDTH) * WIDTH;
#pragma unroll 1
                for (int n = part; n < Outputs::COUNT; n += PARTS) {
                    const Outputs run(n);
                    const Deltas dy(block, map, run.row, run.column);
#pragma unroll
                    for (int t = 0; t < RUN; t++) sums[TAPS] += dy.at[t];
#pragma unroll
                    for (int i = 0; i < HEIGHT; i++) {
                        const int row = Down::input(run.row, top + i);
                        if (Down::is_padding(row)) continue;
                        const auto x = inputs<RUN, WIDTH>(block, link, row, run.column, left);
#pragma unroll
                        for (int t = 0; t < RUN; t++)
#pragma unroll
                            for (int j = 0; j < WIDTH; j++)
                                sums[i * WIDTH + j] += dy.at[t] * x.at[t * STRIDE + j];
                    }
                }
            },
            [&](int item, int k, float sum) {
                const int map = Links::target(item / PER_LINK);
                if (k < TAPS) block.gradient(START + item * TAPS + k) += sum;
                else if (item == Links::first(map) * PER_LINK) block.gradient(BIASES + map) += sum;
            });
    }

    // One thread owns each run of inputs and gathers from the windows that cover it. Scattering
    // would need atomics. Runs start on multiples of the stride, so which tap joins which input to
    // which output is known when compiling. Lanes go across the maps first, so that a warp near
    // the top or bottom skips the kernel rows that none of its lanes has.
    static __device__ __forceinline__ void input_gradient(const Block& block) {
        constexpr int RUN = ByInput::RUN, PARTS = ByInput::PARTS;
        using Inputs = Run<In, RUN, In::MAPS, true>;
        static_assert(Inputs::PER_ROW == 1 || RUN % STRIDE == 0);
        // The run meets the outputs LOW to HIGH, counted from its first column over the stride.
        constexpr int LOW = (Across::BEFORE - Across::SIZE + 1) / STRIDE;
        constexpr int HIGH = (Across::BEFORE + RUN - 1) / STRIDE;
        using Deltas = Span<Out, HIGH - LOW + 1, true>;
        sum_each<Inputs::COUNT, PARTS, RUN>(
            [&](Inputs run, int part, float* dx) {
                const int last = Links::first_reader(run.map + 1);
#pragma unroll 1
                for (int n = Links::first_reader(run.map) + part; n < last; n += PARTS) {
                    const int link = Links::reader(n), map = Links::target(link);
#pragma unroll(rows_unrolled(RUN))
                    for (int i = 0; i < Down::SIZE; i++) {
                        const int row = Down::output(run.row, i);
                        if (row < 0) continue;
                        const Deltas dy(block, map, row, run.column / STRIDE + LOW);
                        const float* w = weights(block) + START + link * AREA + i * Across::SIZE;
#pragma unroll
                        for (int j = 0; j < Across::SIZE; j++)
#pragma unroll
                            for (int t = 0; t < RUN; t++) {
                                const int start = t + Across::BEFORE - j;
                                const bool meets = Inputs::PER_ROW > 1 ? start % STRIDE == 0
                                                                       : Across::output(t, j) >= 0;
                                if (meets) dx[t] += w[j] * dy.at[start / STRIDE - LOW];
                            }
                    }
                }
            },
            [&](Inputs run, int t, float dx) {
                if (run.has(t)) In::set_delta(block, run.index(t), dx);
            });
    }

    template <class Optimizer>
    static __device__ __forceinline__ void backward(const Block& block, const Step& step) {
        weight_gradient(block);
        ByWeight::Overlapped::template run<Optimizer>(block, step);
        if constexpr (In::HAS_DELTA) {
            __syncthreads();  // The deltas overwrite the inputs.
            input_gradient(block);
            ByInput::Overlapped::template run<Optimizer>(block, step);
        }
    }
};
