// Layers that shrink each map by DOWN x ACROSS windows that do not overlap. A thread takes RUN
// windows of a row at a time. Only one thread touches an input, so it can put the delta there.
#pragma once
#include "layers/layer.cuh"
#include "layers/runs.cuh"

template <class In, class Out, int DOWN, int ACROSS, int RUN> struct Pooling : Layer {
    using Windows = Run<Out, RUN>;
    static_assert(!Windows::RAGGED);
    static constexpr int AREA = DOWN * ACROSS, UNROLL = AREA <= 16 ? AREA : 4;

    static __device__ __forceinline__ int corner(Windows run, int t) {
        return In::index(run.map, run.row * DOWN, (run.column + t) * ACROSS);
    }

    // Calls work(index of an input) for window t of a run, column by column.
    template <class Work>
    static __device__ __forceinline__ void each_input(Windows run, int t, Work work) {
#pragma unroll UNROLL
        for (int k = 0; k < AREA; k++) work(corner(run, t) + In::index(0, k % DOWN, k / DOWN));
    }

    // Calls finish(run, t, read(run, t)) for every window. Loads cannot pass stores, so a whole run
    // is read first.
    template <class Read, class Finish>
    static __device__ __forceinline__ void each_window(Read read, Finish finish) {
        for_each<Windows::COUNT, 1>([&](Windows run) {
            decltype(read(run, 0)) results[RUN];
#pragma unroll
            for (int t = 0; t < RUN; t++) results[t] = read(run, t);
#pragma unroll
            for (int t = 0; t < RUN; t++) finish(run, t, results[t]);
        });
    }

    // Inputs that no window covers have no effect on the loss.
    static __device__ __forceinline__ void clear_ragged_edge(const Block& block) {
        if constexpr (In::HAS_DELTA && (In::HEIGHT % DOWN || In::WIDTH % ACROSS))
            for_each<In::UNITS>([&](int unit) {
                const int row = unit / In::WIDTH % In::HEIGHT, column = unit % In::WIDTH;
                if (row >= Out::HEIGHT * DOWN || column >= Out::WIDTH * ACROSS)
                    In::in(block)[In::index(unit / (In::HEIGHT * In::WIDTH), row, column)] = 0.0f;
            });
    }
};

// What the layers share whose output is a multiple of a window's sum.
template <class In, class Out, int DOWN, int ACROSS, int RUN>
struct SumPooling : Pooling<In, Out, DOWN, ACROSS, RUN> {
    using Base = Pooling<In, Out, DOWN, ACROSS, RUN>;
    using Windows = typename Base::Windows;
    // Going backward a lane takes a strip, which is one row of a run's inputs: whole windows lie an
    // even number of banks apart.
    static constexpr int ROWS = Out::HEIGHT * DOWN, STRIPS_PER_MAP = ROWS * Windows::PER_ROW;

    // y = output(map, sum of a window)
    template <class Output>
    static __device__ __forceinline__ void pool(const Block& block, Output output) {
        Base::each_window(
            [&](Windows run, int t) {
                float total = 0.0f;
                Base::each_input(run, t, [&](int index) { total += In::in(block)[index]; });
                return output(run.map, total);
            },
            [&](Windows run, int t, float y) { Out::activate(block, run.index(t), y); });
    }

    // Gives a strip's inputs weight * dy, and adds their part of the gradient by the weight and by
    // a bias to `sums`.
    static __device__ __forceinline__ void spread(const Block& block, int map, unsigned strip,
                                                  float weight, float* sums) {
        const int row = strip % ROWS, column = strip / ROWS * RUN;
        const int first = In::index(map, row, column * ACROSS);
        const Span<Out, RUN> dy(block, map, row / DOWN, column);
#pragma unroll
        for (int t = 0; t < RUN; t++) {
            if (row % DOWN == 0) sums[1] += dy.at[t];
#pragma unroll(Base::UNROLL)
            for (int j = 0; j < ACROSS; j++) {
                const int index = first + t * ACROSS + j;
                sums[0] += dy.at[t] * In::in(block)[index];
                if (In::HAS_DELTA) In::set_delta(block, index, weight * dy.at[t]);
            }
        }
    }
};

// y = weight * (sum of a window) + bias. The weights start at START and the biases follow them.
// PARTS lanes share a map in the backward pass.
template <class In, class Out, int DOWN, int ACROSS, int RUN, int START, int PARTS>
struct Subsample : SumPooling<In, Out, DOWN, ACROSS, RUN> {
    using Base = SumPooling<In, Out, DOWN, ACROSS, RUN>;

    static __device__ __forceinline__ void forward(const Block& block) {
        Base::pool(block, [&](int map, float total) {
            const float* w = block.weight<0, SUMMED>(START + map);
            return w[0] * total + w[Out::MAPS];
        });
    }

    template <class Optimizer>
    static __device__ __forceinline__ void backward(const Block& block, const Step&) {
        sum_each<Out::MAPS, PARTS, 2, true>(
            [&](int map, int part, float* sums) {
                const float w = *block.weight<0, SUMMED>(START + map);
#pragma unroll 1
                for (unsigned strip = part; strip < Base::STRIPS_PER_MAP; strip += PARTS)
                    Base::spread(block, map, strip, w, sums);
            },
            [&](int map, int n, float sum) { block.gradient(START + n * Out::MAPS + map) += sum; });
        Base::clear_ragged_edge(block);
    }
};

// y = the mean of a window, which may be a whole map.
template <class In, class Out, int DOWN, int ACROSS, int RUN>
struct AvgPool : SumPooling<In, Out, DOWN, ACROSS, RUN> {
    using Base = SumPooling<In, Out, DOWN, ACROSS, RUN>;
    static constexpr float SHARE = 1.0f / Base::AREA;

    static __device__ __forceinline__ void forward(const Block& block) {
        Base::pool(block, [](int, float total) { return SHARE * total; });
    }

    template <class Optimizer>
    static __device__ __forceinline__ void backward(const Block& block, const Step&) {
        constexpr int STRIPS = Base::STRIPS_PER_MAP;
        if constexpr (In::HAS_DELTA)
            for_each<Out::MAPS * STRIPS, 1>([&](unsigned item) {
                float unused[2] = {};
                Base::spread(block, item / STRIPS, item % STRIPS, SHARE, unused);
            });
        Base::clear_ragged_edge(block);
    }
};

// Of equal values the leftmost, then the topmost, wins. A NaN wins too, so that it shows.
template <class In, class Out, int DOWN, int ACROSS, int RUN>
struct MaxPool : Pooling<In, Out, DOWN, ACROSS, RUN> {
    using Base = Pooling<In, Out, DOWN, ACROSS, RUN>;
    using Windows = typename Base::Windows;
    struct Winner { int index; float value; };

    static __device__ __forceinline__ Winner winner(const Block& block, Windows run, int t) {
        Winner best = {Base::corner(run, t), In::in(block)[Base::corner(run, t)]};
        Base::each_input(run, t, [&](int index) {
            const float x = In::in(block)[index];
            if (x > best.value || x != x) best = {index, x};
        });
        return best;
    }

    static __device__ __forceinline__ void forward(const Block& block) {
        Base::each_window(
            [&](Windows run, int t) { return winner(block, run, t).value; },
            [&](Windows run, int t, float y) { Out::activate(block, run.index(t), y); });
    }

    template <class Optimizer>
    static __device__ __forceinline__ void backward(const Block& block, const Step&) {
        if constexpr (In::HAS_DELTA)
            Base::each_window(
                [&](Windows run, int t) { return winner(block, run, t).index; },
                [&](Windows run, int t, int best) {
                    const float dy = Out::in(block)[run.index(t)];
                    Base::each_input(run, t, [&](int index) {
                        In::set_delta(block, index, index == best ? dy : 0.0f);
                    });
                });
        Base::clear_ragged_edge(block);
    }
};
