// What the kernels ask of a layer that reads the maps In and writes the maps Out:
//
//   prepare(block)                  once a launch
//   forward(block)                  Out from In
//   backward<Optimizer>(block, step) the deltas of In from those of Out, and the weights' gradient
//
// A barrier follows each call. Weights that many units share add their gradient to the block's.
// For the others the gradient is a product of inputs and deltas, and as large as the weights. At
// batch 1 the layer applies it at once, or defers some of the rows (see overlap.cuh). Otherwise
// the Optimizer is Frozen and the layer records the factors, from which the update kernel forms
// the gradient in TILES tiles:
//
//   add_up(tile, batch, sums)       one warp's share of the tile's ELEMENTS gradients
//   weight_of(tile, element)        the index of that weight, or -1
#pragma once
#include "block.cuh"
#include "optimizers.cuh"

struct Step {
    float* record;              // This sample's, for updates that come later.
    const float* coefficients;  // The optimizer's, at batch 1.
};

// What the update kernel has of one model.
struct Batch {
    const float* __restrict__ records;    // (samples, RECORD)
    const float* __restrict__ gradients;  // (blocks, SUMMED)
    const float* weights;
    int samples, blocks;
};

// Warp w of the update kernel adds up terms w, w + WARPS, ... of each sum.
constexpr int WARPS = THREADS / WARP;

struct Layer {
    static constexpr int TILES = 0;
    static constexpr bool NEEDS_KEY = false;
    static __device__ __forceinline__ void prepare(const Block&) {}
};

// Tiles over the weights [START, STOP) that give each lane one quad.
template <int START, int STOP> struct QuadTiles : Layer {
    static constexpr int ELEMENTS = 4 * WARP, TILES = ceil_div(STOP - START, ELEMENTS);

    static __device__ __forceinline__ int weight_of(int tile, int element) {
        const int index = START + tile * ELEMENTS + element;
        return index < STOP ? index : -1;
    }
};
