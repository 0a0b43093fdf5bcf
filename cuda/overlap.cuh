// Work for the threads from FIRST on, in a phase of a convolution that leaves them idle. A
// convolution has no use for L2, and a large matrix waits for little else.
#pragma once
#include "layers/layer.cuh"

struct Idle {
    template <class Optimizer = Frozen>
    static __device__ __forceinline__ void run(const Block&, const Step& = {}) {}
};

// On the way forward: copies the weights [START, STOP) of a later layer into shared memory.
template <int FIRST, int START, int STOP> struct Prefetch {
    static __device__ __forceinline__ void run(const Block& block) {
        if (block.on_first_sample)
            copy<STOP - START, FIRST>(block.shared + WEIGHTS_AT + START, block.state + START);
    }
};

// On the way back, at batch 1: updates the weights [START, STOP), which a Dense layer deferred.
template <int FIRST, int START, int STOP, class Matrix> struct DeferredUpdate {
    template <class Optimizer>
    static __device__ __forceinline__ void run(const Block& block, const Step& step) {
        if constexpr (Optimizer::LEARNS)
            Matrix::template update_deferred<Optimizer, START, STOP, FIRST>(block, step);
    }
};
