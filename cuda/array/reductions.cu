// (outer, length, inner) -> (outer, inner), in an order that the sizes alone decide.
#include "array/threads.cuh"

// One team for each of the `count` results.
template <float COMBINE(float, float)>
__device__ void reduce(const float* a, float* out, int count, int length, int inner, int lanes,
                       float value) {
    const Team team(lanes);
    if (team.number < count) {
        const float* line = a + team.number / inner * length * inner + team.number % inner;
#pragma unroll 8
        for (int i = team.lane; i < length; i += lanes) value = COMBINE(value, line[i * inner]);
    }
    value = team.fold<COMBINE>(value);
    if (team.number < count && team.lane == 0) out[team.number] = value;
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
