// (outer, length, inner) -> (outer, inner), in an order that the sizes alone decide.
#include "array/threads.cuh"

// One group for each of the `count` results.
template <float COMBINE(float, float)>
__device__ void reduce(const float* a, float* out, int count, int length, int inner, int lanes,
                       float value) {
    const LaneGroup group(lanes);
    if (group.number < count) {
        const float* line = a + group.number / inner * length * inner + group.number % inner;
#pragma unroll 8
        for (int i = group.lane; i < length; i += lanes) value = COMBINE(value, line[i * inner]);
    }
    value = group.fold<COMBINE>(value);
    if (group.number < count && group.lane == 0) out[group.number] = value;
}

extern "C" __global__ void reduce_sum(const float* a, float* out, int count, int length, int inner,
                                      int lanes) {
    reduce<op::add<float, float>>(a, out, count, length, inner, lanes, 0.0f);
}

extern "C" __global__ void reduce_max(const float* a, float* out, int count, int length, int inner,
                                      int lanes) {
    const float minus_infinity = __int_as_float(0xff800000);
    reduce<op::maximum>(a, out, count, length, inner, lanes, minus_infinity);
}
