// Layers that shrink each map by DOWN x ACROSS windows that do not overlap. The thread that owns a
// window is the only one to touch its inputs, so it can replace them with their deltas.
#pragma once
#include "layers/layer.cuh"

template <class In, class Out, int DOWN, int ACROSS> struct Pooling : Layer {
    static constexpr int AREA = DOWN * ACROSS, POSITIONS = Out::HEIGHT * Out::WIDTH;
    static constexpr int UNROLL = AREA <= 16 ? AREA : 4;

    struct Window {
        const int map, output, corner;

        __device__ __forceinline__ Window(int map, int row, int column)
            : map(map), output(Out::index(map, row, column)),
              corner(In::index(map, row * DOWN, column * ACROSS)) {}
        __device__ __forceinline__ Window(int unit)
            : Window(unit / POSITIONS, unit % POSITIONS / Out::WIDTH, unit % Out::WIDTH) {}

        // Calls work(index of an input), column by column.
        template <class Work> __device__ __forceinline__ void each_input(Work work) const {
#pragma unroll UNROLL
            for (int k = 0; k < AREA; k++) work(corner + In::index(0, k % DOWN, k / DOWN));
        }
    };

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

// y = weight * (sum of a window) + bias. The weights start at START and the biases follow them.
// PARTS lanes share a map in the backward pass.
template <class In, class Out, int DOWN, int ACROSS, int START, int PARTS>
struct Subsample : Pooling<In, Out, DOWN, ACROSS> {
    using Base = Pooling<In, Out, DOWN, ACROSS>;
    using Window = typename Base::Window;

    static __device__ __forceinline__ float sum(const Block& block, const Window& window) {
        float total = 0.0f;
        window.each_input([&](int index) { total += In::in(block)[index]; });
        return total;
    }

    static __device__ __forceinline__ void forward(const Block& block) {
        for_each<Out::UNITS>([&](Window window) {
            const float* w = block.weight<0, SUMMED>(START + window.map);
            Out::activate(block, window.output, w[0] * sum(block, window) + w[Out::MAPS]);
        });
    }

    template <class Optimizer>
    static __device__ __forceinline__ void backward(const Block& block, const Step&) {
        sum_each<Out::MAPS, PARTS, 2, true>(
            [&](int map, int part, float* sums) {
                const float w = *block.weight<0, SUMMED>(START + map);
#pragma unroll 1
                for (int position = part; position < Base::POSITIONS; position += PARTS) {
                    const Window window(map, position / Out::WIDTH, position % Out::WIDTH);
                    const float dy = Out::in(block)[window.output];
                    sums[0] += dy * sum(block, window);
                    sums[1] += dy;
                    if constexpr (In::HAS_DELTA)
                        window.each_input([&](int index) { In::set_delta(block, index, w * dy); });
                }
            },
            [&](int map, const float* sums) {
                block.gradient(START + map) += sums[0];
                block.gradient(START + Out::MAPS + map) += sums[1];
            });
        Base::clear_ragged_edge(block);
    }
};

// Of equal values the leftmost, then the topmost, wins. A NaN wins too, so that it shows.
template <class In, class Out, int DOWN, int ACROSS>
struct MaxPool : Pooling<In, Out, DOWN, ACROSS> {
    using Base = Pooling<In, Out, DOWN, ACROSS>;
    using Window = typename Base::Window;
    struct Winner { int index; float value; };

    static __device__ __forceinline__ Winner winner(const Block& block, const Window& window) {
        Winner best = {window.corner, In::in(block)[window.corner]};
        window.each_input([&](int index) {
            const float x = In::in(block)[index];
            if (x > best.value || x != x) best = {index, x};
        });
        return best;
    }

    static __device__ __forceinline__ void forward(const Block& block) {
        for_each<Out::UNITS>([&](Window window) {
            Out::activate(block, window.output, winner(block, window).value);
        });
    }

    template <class Optimizer>
    static __device__ __forceinline__ void backward(const Block& block, const Step&) {
        if constexpr (In::HAS_DELTA)
            for_each<Out::UNITS>([&](Window window) {
                const int best = winner(block, window).index;
                const float dy = Out::in(block)[window.output];
                window.each_input(
                    [&](int index) { In::set_delta(block, index, index == best ? dy : 0.0f); });
            });
        Base::clear_ragged_edge(block);
    }
};
