// The outputs of `count` samples from `first` on. Blocks take samples in turn.

extern "C" __global__ void __launch_bounds__(THREADS, 1)
infer(float scale, float offset, long long first, int count, float* weights,
      const void* __restrict__ data, float* outputs) {
    extern __shared__ __align__(16) float shared[];
    using Output = Net::Output;
    Block block = {shared, weights, false};
    Net::prepare(block);
    for (int n = blockIdx.x; n < count; n += gridDim.x) {
        Inputs::take(block, data, first + n, nullptr, scale, offset);
        Net::forward(block);
        float* row = outputs + (first + n) * Output::UNITS;
        for_each<Output::UNITS>([&](int i) { row[i] = Output::in(block)[i]; });
    }
}
