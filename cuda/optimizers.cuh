// update(w, g, slots, c) moves one weight by its gradient. c holds the step's coefficients, worked
// out on the host, and S the settings of the Python class.
#pragma once
#include "block.cuh"

template <int SLOTS_, int COEFFICIENTS_, bool WRITES_SLOTS_ = true> struct Rule {
    static constexpr int SLOTS = SLOTS_, COEFFICIENTS = COEFFICIENTS_;
    static constexpr bool LEARNS = true, WRITES_SLOTS = WRITES_SLOTS_;
};

template <class S> struct Sgd : Rule<S::momentum != 0.0f, 1> {
    static __device__ __forceinline__ void update(float& w, float g, float* v, const float* c) {
        if constexpr (S::momentum != 0.0f) g = *v = S::momentum * *v + g;
        w -= c[0] * g;
    }
};

// The slots are the decaying sums of g and g^2; c is (step, epsilon, keep).
template <class S> struct Adam : Rule<2, 3> {
    static __device__ __forceinline__ void update(float& w, float g, float* sums, const float* c) {
        sums[0] = S::beta1 * sums[0] + g;
        sums[1] = S::beta2 * sums[1] + g * g;
        w = c[2] * w - c[0] * __fdividef(sums[0], sqrtf(sums[1]) + c[1]);
    }
};

// The slot is 1 / (mu + h).
template <class S> struct LevenbergMarquardt : Rule<1, 1, false> {
    static __device__ __forceinline__ void update(float& w, float g, float* slot, const float* c) {
        w -= c[0] * (g * *slot);
    }
};

// Collects the gradient itself, for those who ask for it.
struct Collect : Rule<1, 0> {
    static __device__ __forceinline__ void update(float&, float g, float* total, const float*) {
        *total += g;
    }
};

// For weights that are fixed, or that a later kernel updates.
struct Frozen {
    static constexpr int SLOTS = 0;
    static constexpr bool LEARNS = false;
};

// One thread's walk over the quads of weights that lie `offset` into each STEP of [START, STOP).
// It calls visit(turn, weights), which returns their gradient, and updates them on the spot.
// Loads cannot pass stores, so several turns are loaded by hand before the first is used.
template <class Optimizer, int START, int STOP, int STEP, class Visit>
__device__ __forceinline__ void sweep(const Block& block, const float* c, int offset, Visit visit) {
    constexpr int SLOTS = Optimizer::SLOTS, TURNS = ceil_div(STOP - START, STEP);
    constexpr int AHEAD = ceil_div(TURNS, ceil_div(TURNS, 12 / (1 + SLOTS)));
    // So many turns of the last round lie inside for all threads, and need no test.
    constexpr int SURE = (STOP - START) / STEP - (TURNS - 1) / AHEAD * AHEAD;
    static_assert(STOP <= RESIDENT || RESIDENT <= START, "all in one kind of memory");
#pragma unroll 1
    for (int turn = 0; turn < TURNS; turn += AHEAD) {
        // Within a round, addresses differ from these by constants, which cost no instruction.
        const int first = START + offset + turn * STEP;
        float *weights = block.weight<START, STOP>(first), *state = block.state + first;
        Quad held[AHEAD][1 + SLOTS] = {};  // The weights, then each slot.
#pragma unroll
        for (int a = 0; a < AHEAD; a++) {
            if (a >= SURE && first >= STOP - a * STEP) continue;
            held[a][0] = load(weights + a * STEP);
#pragma unroll
            for (int s = 1; s <= SLOTS; s++) held[a][s] = load(state + (s * SIZE + a * STEP));
        }
#pragma unroll
        for (int a = 0; a < AHEAD; a++) {
            if (a >= SURE && first >= STOP - a * STEP) continue;
            [[maybe_unused]] const Quad gradient = visit(turn + a, held[a][0]);
            if constexpr (Optimizer::LEARNS) {
#pragma unroll
                for (int k = 0; k < 4; k++) {
                    float own[1 + SLOTS];
#pragma unroll
                    for (int s = 0; s <= SLOTS; s++) own[s] = held[a][s].at[k];
                    Optimizer::update(own[0], gradient.at[k], own + 1, c);
#pragma unroll
                    for (int s = 0; s <= SLOTS; s++) held[a][s].at[k] = own[s];
                }
                store(weights + a * STEP, held[a][0]);
#pragma unroll
                for (int s = 1; s <= SLOTS * Optimizer::WRITES_SLOTS; s++)
                    store(state + (s * SIZE + a * STEP), held[a][s]);
            }
        }
    }
}

// The whole block updates the weights [START, STOP); gradient(index) gives a quad's gradient.
template <class Optimizer, int START, int STOP, class Gradient>
__device__ __forceinline__ void update_all(const Block& block, const float* c, Gradient gradient) {
    const int offset = 4 * thread_index();
    sweep<Optimizer, START, STOP, 4 * THREADS>(block, c, offset, [&](int turn, const Quad&) {
        return gradient(START + offset + turn * 4 * THREADS);
    });
}
