// What the array kernels share: scalar functions, and threads that work on one sum together.
#pragma once

// Under NumPy's names, and like NumPy's they hand a NaN on, so that divergence shows.
namespace op {
template <class A, class B> __device__ auto add(A a, B b) { return a + b; }
template <class A, class B> __device__ auto subtract(A a, B b) { return a - b; }
template <class A, class B> __device__ auto multiply(A a, B b) { return a * b; }
template <class A, class B> __device__ bool equal(A a, B b) { return a == b; }
template <class A, class B> __device__ bool greater(A a, B b) { return a > b; }
template <class A> __device__ A copy(A a) { return a; }
// Through unsigned numbers, whose overflow is defined.
__device__ inline int add(int a, int b) { return unsigned(a) + unsigned(b); }
__device__ inline int multiply(int a, int b) { return unsigned(a) * unsigned(b); }
__device__ inline int bitwise_and(int a, int b) { return a & b; }
__device__ inline int bitwise_xor(int a, int b) { return a ^ b; }
__device__ inline int right_shift(int a, int b) { return a >> b; }
__device__ inline float divide(float a, float b) { return a / b; }
__device__ inline float maximum(float a, float b) { return a > b || a != a ? a : b; }
__device__ inline float minimum(float a, float b) { return a < b || a != a ? a : b; }
__device__ inline float negative(float a) { return -a; }
__device__ inline float where(float holds, float a, float b) { return holds != 0.0f ? a : b; }
__device__ inline float sqrt(float a) { return sqrtf(a); }
__device__ inline float exp(float a) { return expf(a); }
__device__ inline float log(float a) { return logf(a); }
__device__ inline float tanh(float a) { return tanhf(a); }
__device__ inline float floor(float a) { return floorf(a); }
}  // namespace op

__device__ inline int thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }

// `lanes` neighbouring threads of a warp, a power of two.
struct LaneGroup {
    int lanes, number, lane;

    __device__ explicit LaneGroup(int n) : lanes(n), lane(threadIdx.x % n) {
        number = blockIdx.x * (blockDim.x / n) + threadIdx.x / n;
    }
    // Combines the lanes' values in a fixed tree. The whole warp must call it.
    template <float COMBINE(float, float)> __device__ float fold(float value) const {
        for (int apart = lanes / 2; apart; apart /= 2)
            value = COMBINE(value, __shfl_xor_sync(~0u, value, apart));
        return value;
    }
};
