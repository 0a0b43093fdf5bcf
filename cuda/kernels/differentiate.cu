// The first launch of a step: forward pass, loss and backward pass of the `count` samples from
// `first` on. blockIdx.y is the model, whose blocks take its samples in turn.
//
// samples, keys, losses: (models, length)     warps: (models, length, 2, terms)
// records: (models, count, RECORD)            gradients: (models, blocks, SUMMED)

extern "C" __global__ void __launch_bounds__(THREADS, 1)
differentiate(float* states, const void* __restrict__ data, float scale, float offset,
              const int* __restrict__ labels, const float* __restrict__ wanted,
              const int* __restrict__ samples, const int* __restrict__ keys,
              const float* __restrict__ warps, float* losses, int length, int rows_of_state,
              float* records, float* gradients, float share, int count, int first) {
    extern __shared__ __align__(16) float shared[];
    const size_t model = blockIdx.y, start = model * length + first;
    Block block = {shared, states + model * rows_of_state * SIZE};
    int next = samples[start + blockIdx.x];
    Net::prepare(block);
    for (int n = blockIdx.x; n < count; n += gridDim.x) {
        const int sample = next;
        if (n + gridDim.x < count) next = samples[start + n + gridDim.x];
        const Wanted target(labels, wanted, sample);
        if (Net::NEEDS_KEY) block.key = keys[start + n];
        Inputs::take(block, data, sample, warps + (start + n) * Inputs::WARP_FLOATS, scale, offset);
        Net::forward(block);
        const Step step = {records + (model * count + n) * RECORD, nullptr};
        Net::backward<Loss, Frozen>(block, step, target, share, losses + start + n);
    }
    copy<SUMMED>(gradients + (model * gridDim.x + blockIdx.x) * SUMMED, shared + GRADIENT_AT);
}
