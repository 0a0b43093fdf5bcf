// The second launch of a step. A block owns one tile of the weights of model blockIdx.y: its warps
// share out the terms of the gradient, and then one thread adds the warps' sums in order and
// updates the weight. With no atomics, a run repeats bit for bit.

// The gradient that the blocks of the first launch have summed over their own samples.
struct Summed : QuadTiles<0, SUMMED> {
    static __device__ __forceinline__ void add_up(int tile, const Batch& batch, float* sums) {
        const int element = 4 * (threadIdx.x % WARP), index = weight_of(tile, element);
        if (index < 0) return;
        Quad total = {};
#pragma unroll 4
        for (int block = threadIdx.x / WARP; block < batch.blocks; block += WARPS) {
            const Quad part = load(batch.gradients + block * SUMMED + index);
#pragma unroll
            for (int k = 0; k < 4; k++) total.at[k] += part.at[k];
        }
        store(sums + element, total);
    }
};

constexpr int LARGEST_TILE = 512;

// Does nothing unless `tile` is one of the layer's; counts it down to the next layer's tiles.
template <class L>
__device__ __forceinline__ void update_tile(int& tile, const Batch& batch, float* state,
                                            const float* coefficients, float* sums) {
    if constexpr (L::TILES > 0) {
        static_assert(L::ELEMENTS <= LARGEST_TILE);
        if (within(tile, L::TILES)) {
            L::add_up(tile, batch, sums + threadIdx.x / WARP * L::ELEMENTS);
            __syncthreads();
            for_each<L::ELEMENTS, 1>([&](int element) {
                const int index = L::weight_of(tile, element);
                if (index < 0) return;
                float own[1 + Optimizer::SLOTS], gradient = 0.0f;
#pragma unroll
                for (int s = 0; s <= Optimizer::SLOTS; s++) own[s] = state[s * SIZE + index];
#pragma unroll
                for (int warp = 0; warp < WARPS; warp++)
                    gradient += sums[warp * L::ELEMENTS + element];
                Optimizer::update(own[0], gradient, own + 1, coefficients);
#pragma unroll
                for (int s = 0; s <= Optimizer::SLOTS * Optimizer::WRITES_SLOTS; s++)
                    state[s * SIZE + index] = own[s];
            });
        }
        tile -= L::TILES;
    }
}

template <class Output, class... Layers>
__device__ __forceinline__ void update_network(Network<Output, Layers...>, const Batch& batch,
                                               float* state, const float* coefficients,
                                               float* sums) {
    static_assert((Summed::TILES + ... + Layers::TILES) == UPDATE_TILES);
    int tile = blockIdx.x;
    update_tile<Summed>(tile, batch, state, coefficients, sums);
    (update_tile<Layers>(tile, batch, state, coefficients, sums), ...);
}

// coefficients: (models, steps, Optimizer::COEFFICIENTS)
extern "C" __global__ void __launch_bounds__(THREADS, 2)
update(float* states, const float* __restrict__ records, const float* __restrict__ gradients,
       const float* __restrict__ coefficients, int steps, int blocks, int count, int step) {
    __shared__ __align__(16) float sums[WARPS * LARGEST_TILE];
    const size_t model = blockIdx.y;
    float* state = states + model * (1 + Optimizer::SLOTS) * SIZE;
    const Batch batch = {records + model * count * RECORD, gradients + model * blocks * SUMMED,
                         state, count, blocks};
    update_network(Net(), batch, state,
                   coefficients + (model * steps + step) * Optimizer::COEFFICIENTS, sums);
}
