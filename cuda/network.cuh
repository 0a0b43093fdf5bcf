// Layers in a row: one sample's passes, by one block, in shared memory.
#pragma once
#include "activations.cuh"
#include "layers/layer.cuh"

// What one sample should give: a class, or else a row of wanted outputs.
template <int OUTPUTS, bool CLASSES> struct Target {
    int label;
    const float* wanted;

    __device__ __forceinline__ Target(const int* labels, const float* rows, size_t sample)
        : label(CLASSES ? labels[sample] : 0),
          wanted(CLASSES ? nullptr : rows + sample * OUTPUTS) {}
    __device__ __forceinline__ float operator()(int i) const {
        return CLASSES ? float(i == label) : wanted[i];
    }
};

template <class Output_, class... Layers> struct Network {
    using Output = Output_;
    static constexpr bool NEEDS_KEY = (Layers::NEEDS_KEY || ...);

    // The barrier that follows the first sample's input completes this.
    static __device__ __forceinline__ void prepare(const Block& block) {
        copy<PRELOADED>(block.shared + WEIGHTS_AT, block.state);
        for_each<SUMMED>([&](int index) { block.gradient(index) = 0.0f; });
        (Layers::prepare(block), ...);
    }

    static __device__ __forceinline__ void forward(Block& block) {
        ((Layers::forward(block), __syncthreads()), ...);
        block.on_first_sample = false;
    }

    // Writes the sample's loss and back-propagates `share` of it.
    template <class Loss, class Optimizer, class Wanted>
    static __device__ __forceinline__ void backward(const Block& block, const Step& step,
                                                    Wanted target, float share, float* loss) {
        if (threadIdx.x < WARP) {
            auto emit = [&](int i, float dy) { Output::set_delta(block, i, share * dy); };
            const float value = Loss::template loss<Output::UNITS>(Output::in(block), target, emit);
            if (threadIdx.x == 0) *loss = value;
        }
        __syncthreads();
        last_to_first<Optimizer, Layers...>(block, step);
    }

    template <class Optimizer, class First, class... Rest>
    static __device__ __forceinline__ void last_to_first(const Block& block, const Step& step) {
        if constexpr (sizeof...(Rest) > 0) last_to_first<Optimizer, Rest...>(block, step);
        First::template backward<Optimizer>(block, step);
        __syncthreads();
    }
};
