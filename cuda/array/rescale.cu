// stored = (x - origin) * factor, with the two constants of x's channel. Given is defined first.
// The origin may be large beside the differences, so this takes double precision.

extern "C" __global__ void rescale(const double* origins, const double* factors, int channels,
                                   int area, long long count, const void* given, float* stored) {
    const long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    const int channel = i / area % channels;
    if (i < count) stored[i] = (((const Given*)given)[i] - origins[channel]) * factors[channel];
}
