// Batch 1: block blockIdx.x takes `count` steps of its model, from step `first` on. Each step needs
// the one before, so nothing leaves the multiprocessor that it has room for.
//
// samples, keys, losses: (models, length)     warps: (models, length, 2, terms)
// coefficients: (models, length, Optimizer::COEFFICIENTS)     records: (models, RECORD)

template <int STOP>  // A template, since a network may have no summed weights.
__device__ __forceinline__ void update_summed(const Block& block, const float* c) {
    if constexpr (STOP > 0)
        update_all<Optimizer, 0, STOP>(block, c, [&](int index) {
            const Quad gradient = load(&block.gradient(index));
            store(&block.gradient(index), {});
            return gradient;
        });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
descend(float* states, const void* __restrict__ data, float scale, float offset,
        const int* __restrict__ labels, const float* __restrict__ wanted,
        const int* __restrict__ samples, const int* __restrict__ keys,
        const float* __restrict__ warps, float* losses, int length,
        const float* __restrict__ coefficients, float* records, int count, int first) {
    extern __shared__ __align__(16) float shared[];
    const size_t model = blockIdx.x, start = model * length + first;
    Block block = {shared, states + model * (1 + Optimizer::SLOTS) * SIZE};
    int next = samples[start];
    Net::prepare(block);
    for (int n = 0; n < count; n++) {
        // What is loaded here is not waited for until it is used.
        const int sample = next;
        if (n + 1 < count) next = samples[start + n + 1];
        const Wanted target(labels, wanted, sample);
        if (Net::NEEDS_KEY) block.key = keys[start + n];
        float c[Optimizer::COEFFICIENTS];
#pragma unroll
        for (int k = 0; k < Optimizer::COEFFICIENTS; k++)
            c[k] = coefficients[(start + n) * Optimizer::COEFFICIENTS + k];

        Inputs::take(block, data, sample, warps + (start + n) * Inputs::WARP_FLOATS, scale, offset);
        Net::forward(block);
        const Step step = {records + model * RECORD, c};
        Net::backward<Loss, Optimizer>(block, step, target, 1.0f, losses + start + n);
        update_summed<SUMMED>(block, c);  // The next input's barrier completes it.
    }
    __syncthreads();
    copy<RESIDENT>(block.state, shared + WEIGHTS_AT);
}
