// Dropout, with the masks of gpunet/layers/dropout.py. A mask is a hash of the sample's key, so
// the backward pass computes it again instead of keeping it.
#pragma once
#include "layers/layer.cuh"

// NUMBER layers come before it. A unit is kept if its hash lies above THRESHOLD.
template <class In, class Out, unsigned NUMBER, int THRESHOLD> struct Dropout : Layer {
    static constexpr double RATE = 0.5 + THRESHOLD / 4294967296.0;
    static constexpr bool NEEDS_KEY = RATE > 0;

    static __device__ __forceinline__ float factor(const Block& block, unsigned unit) {
        if (!NEEDS_KEY || !block.training) return 1.0f;
        unsigned h = block.key + unit * 0x9E3779B9u + NUMBER * 0x632BE5ABu;
        h = (h ^ h >> 16) * 0x7FEB352Du;
        h = (h ^ h >> 15) * 0x846CA68Bu;
        return int(h) > THRESHOLD ? float(1 / (1 - RATE)) : 0.0f;
    }

    static __device__ __forceinline__ void forward(const Block& block) {
        for_each<In::UNITS>([&](int unit) {
            const float x = In::in(block)[In::index(unit)];
            Out::activate(block, Out::index(unit), x * factor(block, unit));
        });
    }

    template <class Optimizer>
    static __device__ __forceinline__ void backward(const Block& block, const Step&) {
        if constexpr (In::HAS_DELTA)
            for_each<In::UNITS>([&](int unit) {
                const float dy = Out::in(block)[Out::index(unit)];
                In::set_delta(block, In::index(unit), dy * factor(block, unit));
            });
    }
};
