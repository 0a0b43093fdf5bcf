// y = value(a), and the derivative from y. All of them hand a NaN on, so that divergence shows.
#pragma once

struct Identity {
    static __device__ __forceinline__ float value(float a) { return a; }
    static __device__ __forceinline__ float derivative(float) { return 1.0f; }
};

struct Sigmoid {
    // Two special-function instructions; an exponential that overflows still gives 0.
    static __device__ __forceinline__ float value(float a) {
        return __fdividef(1.0f, 1.0f + __expf(-a));
    }
    static __device__ __forceinline__ float derivative(float y) { return y * (1.0f - y); }
};

struct Tanh {
    static __device__ __forceinline__ float value(float a) {
        return 2.0f * Sigmoid::value(2.0f * a) - 1.0f;
    }
    static __device__ __forceinline__ float derivative(float y) { return 1.0f - y * y; }
};

// 1.7159 tanh(2a / 3). Multiplied out, it takes no more instructions than Tanh.
struct ScaledTanh {
    static constexpr float AMPLITUDE = 1.7159f, STEEPNESS = 2.0f / 3.0f;

    static __device__ __forceinline__ float value(float a) {
        return 2.0f * AMPLITUDE * Sigmoid::value(2.0f * STEEPNESS * a) - AMPLITUDE;
    }
    static __device__ __forceinline__ float derivative(float y) {
        return (AMPLITUDE * AMPLITUDE - y * y) * (STEEPNESS / AMPLITUDE);
    }
};

struct Relu {
    static __device__ __forceinline__ float value(float a) { return a < 0.0f ? 0.0f : a; }
    static __device__ __forceinline__ float derivative(float y) { return y > 0.0f ? 1.0f : 0.0f; }
};

struct LeakyRelu {
    static constexpr float SLOPE = 0.01f;

    static __device__ __forceinline__ float value(float a) { return a > 0.0f ? a : SLOPE * a; }
    static __device__ __forceinline__ float derivative(float y) { return y > 0.0f ? 1.0f : SLOPE; }
};
