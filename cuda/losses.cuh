// One warp works out a sample's loss from the N outputs y and the targets t(i). It hands each
// dE/dy to emit(i, dy), which may overwrite y[i]. S holds the settings of the Python class.
#pragma once
#include "block.cuh"

// The total of term(i) over the outputs, in every lane. An output always meets the same lane.
template <int N, class Term> __device__ __forceinline__ float over_outputs(Term term) {
    float sum = 0.0f;
    for (int i = threadIdx.x; i < N; i += WARP) sum += term(i);
    return lane_sum(sum);
}

// -log softmax(gain * y)_label; with RUBBISH the softmax has one more score, `rubbish`.
template <int N, bool RUBBISH, class Target, class Emit>
__device__ __forceinline__ float cross_entropy(const float* y, Target t, Emit emit, float gain,
                                               float rubbish) {
    constexpr float SMALLEST_EXPONENT = -40.0f;
    float top = RUBBISH ? rubbish : gain * y[0];
    for (int i = threadIdx.x; i < N; i += WARP) top = fmaxf(top, gain * y[i]);
#pragma unroll
    for (int bit = 1; bit < WARP; bit *= 2) top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, bit));
    __syncwarp();  // Every lane has read y[0].

    auto odds = [&](float score) { return expf(fmaxf(score - top, SMALLEST_EXPONENT)); };
    float total = over_outputs<N>([&](int i) { return odds(gain * y[i]); });
    if (RUBBISH) total += odds(rubbish);
    return logf(total) - over_outputs<N>([&](int i) {
        const float score = gain * y[i];
        emit(i, gain * (__fdividef(odds(score), total) - t(i)));
        return t(i) * (score - top);
    });
}

// E = scale * y_label
template <class S> struct Distance {
    template <int N, class Target, class Emit>
    static __device__ __forceinline__ float loss(const float* y, Target t, Emit emit) {
        return over_outputs<N>([&](int i) {
            const float dy = S::scale * t(i), term = dy * y[i];
            emit(i, dy);
            return term;
        });
    }
};

// With d = scale * y, E = d_label + log(exp(-j) + sum_i exp(-d_i))
template <class S> struct Map {
    template <int N, class Target, class Emit>
    static __device__ __forceinline__ float loss(const float* y, Target t, Emit emit) {
        return cross_entropy<N, true>(y, t, emit, -S::scale, -S::j);
    }
};

template <class S> struct CrossEntropy {
    template <int N, class Target, class Emit>
    static __device__ __forceinline__ float loss(const float* y, Target t, Emit emit) {
        return cross_entropy<N, false>(y, t, emit, 1.0f, 0.0f);
    }
};

// E = 1/2 sum (y - d)^2, where d = low + (1 - low) * t
template <class S> struct SquaredError {
    template <int N, class Target, class Emit>
    static __device__ __forceinline__ float loss(const float* y, Target t, Emit emit) {
        return 0.5f * over_outputs<N>([&](int i) {
            const float error = y[i] - (S::low + (1.0f - S::low) * t(i));
            emit(i, error);
            return error * error;
        });
    }
};
