// How a block's threads share memory and work.
//
// The generated source defines these before it includes anything (all but THREADS count floats):
//   THREADS      the size of a block
//   SIZE         one model's weights; each slot of its optimizer follows them, laid out alike
//   SUMMED       the leading weights, whose gradient a block adds up over its samples
//   RESIDENT     the leading weights that a block keeps a copy of
//   PRELOADED    the leading weights that it copies at the start; the rest are prefetched
//   GRADIENT_AT  where that gradient lies in shared memory, after the activations
//   WEIGHTS_AT   where that copy lies
//   RECORD       what one sample leaves in global memory for the update kernel
#pragma once

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = ~0u;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr bool within(int i, int length) { return unsigned(i) < unsigned(length); }

// threadIdx.x, as a value that the compiler knows nothing about. Otherwise it works out every
// phase's addresses before the loop over samples, and spills registers to keep them.
__device__ __forceinline__ int thread_index() {
    unsigned index = threadIdx.x;
    asm volatile("" : "+r"(index));
    return index % THREADS;
}

// Four floats that travel as one 16-byte access. Every buffer and weight row is aligned for it.
struct Quad { float at[4]; };

__device__ __forceinline__ Quad load(const float* from) {
    const float4 v = *(const float4*)from;
    return {{v.x, v.y, v.z, v.w}};
}

__device__ __forceinline__ void store(float* to, const Quad& q) {
    *(float4*)to = make_float4(q.at[0], q.at[1], q.at[2], q.at[3]);
}

struct Block {
    float* shared;
    float* state;  // Never __restrict__: the read-only cache would miss the block's own updates.
    bool training = true, on_first_sample = true;
    int key = 0;  // The present sample's, for dropout.

    // A weight of the layer that has [START, STOP). At most one layer lies across the end of the
    // resident part, which falls between two of its rows.
    template <int START, int STOP> __device__ __forceinline__ float* weight(int index) const {
        const bool resident = STOP <= RESIDENT || (START < RESIDENT && index < RESIDENT);
        return (resident ? shared + WEIGHTS_AT : state) + index;
    }

    __device__ __forceinline__ float& gradient(int index) const {
        return shared[GRADIENT_AT + index];
    }
};

// One layer's activations in shared memory. The backward pass overwrites each with its delta, the
// gradient by the sum that it was made from.
template <int AT_, int MAPS_, int HEIGHT_, int WIDTH_, int PITCH, int PLANE, class Activation>
struct Maps {
    static constexpr int AT = AT_, MAPS = MAPS_, HEIGHT = HEIGHT_, WIDTH = WIDTH_;
    static constexpr int UNITS = MAPS * HEIGHT * WIDTH;
    static constexpr bool HAS_DELTA = AT > 0;  // The network's input needs none.
    // Two constants follow the units: the input of a bias, and the zero that stands for padding.
    static constexpr int ONE = MAPS * PLANE, ZERO = ONE + 1, FLOATS = ceil_div(ONE + 2, 4) * 4;

    static constexpr int index(int map, int row, int column) {
        return map * PLANE + row * PITCH + column;
    }
    static constexpr int index(unsigned unit) {
        return index(unit / (HEIGHT * WIDTH), unit / WIDTH % HEIGHT, unit % WIDTH);
    }
    static __device__ __forceinline__ float* in(const Block& block) { return block.shared + AT; }

    static __device__ __forceinline__ void activate(const Block& block, int index, float sum) {
        in(block)[index] = Activation::value(sum);
    }
    static __device__ __forceinline__ void set_delta(const Block& block, int index, float dy) {
        in(block)[index] = dy * Activation::derivative(in(block)[index]);
    }
    static __device__ __forceinline__ void set_constants(const Block& block, float one) {
        if (threadIdx.x < FLOATS - ONE) in(block)[ONE + threadIdx.x] = threadIdx.x ? 0.0f : one;
    }
};

// Calls work(item) for each item below ITEMS, shared out over the threads from FIRST on.
template <int ITEMS, int UNROLL = 2, int FIRST = 0, class Work>
__device__ __forceinline__ void for_each(Work work) {
    const int thread = thread_index() - FIRST;
    if (thread < 0) return;
#pragma unroll UNROLL
    for (int first = 0; first < ITEMS; first += THREADS - FIRST) {
        const int item = first + thread;
        if (item < ITEMS) work(item);
    }
}

template <int FLOATS, int FIRST = 0>
__device__ __forceinline__ void copy(float* to, const float* from) {
    for_each<FLOATS / 4, 8, FIRST>([&](int quad) { store(to + 4 * quad, load(from + 4 * quad)); });
}

// Adds up N sums over PARTS lanes that lie STEP apart, and leaves total n + part in sums[n], for
// each multiple n of PARTS. In every round a lane hands half of its sums to another and keeps the
// rest, which takes about N shuffles in all. The tree is fixed, so sums repeat.
template <int N, int PARTS, int STEP, int BIT = 1>
__device__ __forceinline__ void reduce_scatter(float* sums, int part) {
    if constexpr (BIT < PARTS) {
#pragma unroll
        for (int n = 0; n < N; n += 2 * BIT) {
            const float own = sums[n], other = n + BIT < N ? sums[n + BIT] : own;
            const float kept = part & BIT ? other : own, given = part & BIT ? own : other;
            sums[n] = kept + __shfl_xor_sync(ALL_LANES, given, BIT * STEP);
        }
        reduce_scatter<N, PARTS, STEP, 2 * BIT>(sums, part);
    }
}

// The total of a warp, in all its lanes.
__device__ __forceinline__ float lane_sum(float x) {
    reduce_scatter<1, WARP, 1>(&x, 0);
    return x;
}

// Nearly every phase has this form. Each of ITEMS items is N sums, held in registers. PARTS lanes
// of a warp each call add(item, part, sums) for their share of the terms, and then share out the
// calls of finish(item, n, total). Neighbouring lanes take neighbouring items, or with
// PARTS_ADJACENT neighbouring parts: whichever reads neighbouring memory.
template <int ITEMS, int PARTS, int N, bool PARTS_ADJACENT = false, class Add, class Finish>
__device__ __forceinline__ void sum_each(Add add, Finish finish) {
    constexpr int PER_WARP = WARP / PARTS;
    const int thread = thread_index(), lane = thread % WARP;
    const int part = PARTS_ADJACENT ? lane % PARTS : lane / PER_WARP;
    // Whole warps enter and leave the loop together, as the shuffles require.
#pragma unroll 1
    for (int first = thread / WARP * PER_WARP; first < ITEMS; first += THREADS / PARTS) {
        const int item = first + (PARTS_ADJACENT ? lane / PARTS : lane % PER_WARP);
        float sums[N] = {};
        if (item < ITEMS) add(item, part, sums);
        if constexpr (PARTS > 1) __syncwarp();  // finish may overwrite what other parts have read.
        reduce_scatter<N, PARTS, PARTS_ADJACENT ? 1 : PER_WARP>(sums, part);
        if (item < ITEMS) {
#pragma unroll
            for (int n = 0; n < N; n += PARTS)
                if (n + part < N) finish(item, n + part, sums[n]);
        }
    }
}
