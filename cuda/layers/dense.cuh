// Layers in which every unit sees every input: y_i = sum_j term(x_j, w_ij).
#pragma once
#include "layers/layer.cuh"

// A bias is one more column of the matrix, whose input is 1.
struct Product {
    static constexpr float ONE = 1.0f;
    static __device__ __forceinline__ float term(float x, float w) { return x * w; }
    static __device__ __forceinline__ float by_input(float, float w) { return w; }
    static __device__ __forceinline__ float by_weight(float x, float) { return x; }
};

// The RBF layer. It has no bias, so that column and its input stay 0.
struct SquaredDistance {
    static constexpr float ONE = 0.0f;
    static __device__ __forceinline__ float term(float x, float w) { return (x - w) * (x - w); }
    static __device__ __forceinline__ float by_input(float x, float w) { return 2.0f * (x - w); }
    static __device__ __forceinline__ float by_weight(float x, float w) { return 2.0f * (w - x); }
};

// The matrix starts at weight START, with rows PITCH apart and padded with zeros. ROW_PARTS lanes
// share a row in the forward pass, and COLUMN_PARTS lanes a quad of columns in the backward pass.
// At batch 1 the update of the last DEFERRED_ROWS rows is deferred: see overlap.cuh.
template <class In, class Out, class Unit, bool LEARNS, int START, int PITCH, int RECORD_AT,
          int ROW_PARTS, int COLUMN_PARTS, int DEFERRED_ROWS>
struct Dense : Layer {
    static constexpr int ROWS = Out::UNITS, QUADS = ceil_div(In::UNITS + 1, 4);
    static constexpr int STOP = START + ROWS * PITCH, DELTAS_AT = RECORD_AT + In::FLOATS;

    // Rows past the last repeat it; their results are dropped.
    static __device__ __forceinline__ int row_start(int row) {
        return START + min(row, ROWS - 1) * PITCH;
    }

    static __device__ __forceinline__ void prepare(const Block& block) {
        In::set_constants(block, Unit::ONE);
    }

    // Four rows at a time, so that each quad of inputs is read once for four quads of weights.
    static __device__ __forceinline__ void forward(const Block& block) {
        sum_each<ceil_div(ROWS, 4), ROW_PARTS, 4, true>(
            [&](int item, int part, float* sums) {
                const float* rows[4];
#pragma unroll
                for (int r = 0; r < 4; r++)
                    rows[r] = block.weight<START, STOP>(row_start(4 * item + r));
                auto add = [&](int quad) {
                    const Quad x = load(In::in(block) + 4 * quad);
#pragma unroll
                    for (int r = 0; r < 4; r++) {
                        const Quad w = load(rows[r] + 4 * quad);
#pragma unroll
                        for (int k = 0; k < 4; k++) sums[r] += Unit::term(x.at[k], w.at[k]);
                    }
                };
                // The same count for all lanes keeps an unrolled loop's requests on whole sectors.
                constexpr int WHOLE = QUADS / ROW_PARTS * ROW_PARTS;
#pragma unroll 3
                for (int first = 0; first < WHOLE; first += ROW_PARTS) add(first + part);
                if (WHOLE + part < QUADS) add(WHOLE + part);
            },
            [&](int item, int r, float sum) {
                if (4 * item + r < ROWS) Out::activate(block, 4 * item + r, sum);
            });
    }

    // One lane's share of a quad of columns: every PARTS-th row of the weights [FROM, TO).
    template <class Optimizer, int FROM, int TO, int PARTS = COLUMN_PARTS>
    static __device__ __forceinline__ void sweep_rows(const Block& block, const Step& step,
                                                      int quad, int part, Quad x, float* dx) {
        if constexpr (FROM < RESIDENT && RESIDENT < TO) {  // One kind of memory at a time.
            sweep_rows<Optimizer, FROM, RESIDENT, PARTS>(block, step, quad, part, x, dx);
            sweep_rows<Optimizer, RESIDENT, TO, PARTS>(block, step, quad, part, x, dx);
        } else if constexpr (FROM < TO) {
            const float* deltas = Out::in(block) + (FROM - START) / PITCH + part;
            sweep<Optimizer, FROM, TO, PARTS * PITCH>(
                block, step.coefficients, part * PITCH + 4 * quad, [&](int turn, const Quad& w) {
                    const float dy = deltas[turn * PARTS];
                    Quad gradient;
#pragma unroll
                    for (int k = 0; k < 4; k++) {
                        dx[k] += dy * Unit::by_input(x.at[k], w.at[k]);
                        gradient.at[k] = dy * Unit::by_weight(x.at[k], w.at[k]);
                    }
                    return gradient;
                });
        }
    }

    // One pass over the matrix gives the inputs' deltas and, at batch 1, updates it.
    template <class Optimizer>
    static __device__ __forceinline__ void backward(const Block& block, const Step& step) {
        if constexpr (!LEARNS && Optimizer::LEARNS) return backward<Frozen>(block, step);
        constexpr bool SWEEPS = In::HAS_DELTA || Optimizer::LEARNS;
        constexpr int DEFERRED = Optimizer::LEARNS ? STOP - DEFERRED_ROWS * PITCH : START;
        constexpr bool RECORDS = LEARNS && DEFERRED < STOP;  // These rows are updated later.
        if constexpr (LEARNS && !Optimizer::LEARNS)
            copy<Out::FLOATS>(step.record + DELTAS_AT, Out::in(block));
        sum_each<QUADS, SWEEPS ? COLUMN_PARTS : 1, 4>(
            [&](int quad, int part, float* dx) {
                const Quad x = load(In::in(block) + 4 * quad);
                if (RECORDS && part == 0) store(step.record + RECORD_AT + 4 * quad, x);
                if constexpr (SWEEPS) {
                    sweep_rows<Optimizer, START, DEFERRED>(block, step, quad, part, x, dx);
                    sweep_rows<Frozen, DEFERRED, STOP>(block, step, quad, part, x, dx);
                }
            },
            [&](int quad, int k, float dx) {
                if (In::HAS_DELTA && 4 * quad + k < In::UNITS)
                    In::set_delta(block, 4 * quad + k, dx);
            });
    }

    // By now deltas have replaced the inputs, so they come from the record.
    template <class Optimizer, int FROM, int TO, int FIRST>
    static __device__ __forceinline__ void update_deferred(const Block& block, const Step& step) {
        constexpr int PER_ROW = PITCH / 4, IDLE = THREADS - FIRST;
        constexpr int PARTS = IDLE > PER_ROW ? IDLE / PER_ROW : 1;
        for_each<PARTS * PER_ROW, 1, FIRST>([&](unsigned item) {
            const int quad = item % PER_ROW;
            if (quad >= QUADS) return;
            const Quad x = load(step.record + RECORD_AT + 4 * quad);
            float unused[4] = {};
            sweep_rows<Optimizer, FROM, TO, PARTS>(block, step, quad, item / PER_ROW, x, unused);
        });
    }

    // A tile is 16 rows of 32 weights, and a lane has 4 x 4 of them: two loads for 16 products.
    static constexpr int ELEMENTS = 16 * 32, ACROSS = ceil_div(QUADS, 8);
    static constexpr int TILES = LEARNS ? ceil_div(ROWS, 16) * ACROSS : 0;

    static __device__ __forceinline__ int weight_of(int tile, int element) {
        const int row = tile / ACROSS * 16 + element / 32;
        const int column = tile % ACROSS * 32 + element % 32;
        return row < ROWS && column < 4 * QUADS ? START + row * PITCH + column : -1;
    }

    static __device__ __forceinline__ void add_up(int tile, const Batch& batch, float* sums) {
        const int down = threadIdx.x % WARP / 8 * 4, across = threadIdx.x % 8 * 4;
        const int row = tile / ACROSS * 16 + down, column = tile % ACROSS * 32 + across;
        if (row >= ROWS || column >= 4 * QUADS) return;
        Quad w[4], gradient[4] = {};
#pragma unroll
        for (int r = 0; r < 4; r++) w[r] = load(batch.weights + row_start(row + r) + column);
#pragma unroll 4
        for (int sample = threadIdx.x / WARP; sample < batch.samples; sample += WARPS) {
            const float* record = batch.records + size_t(sample) * RECORD;
            const Quad x = load(record + RECORD_AT + column), dy = load(record + DELTAS_AT + row);
#pragma unroll
            for (int r = 0; r < 4; r++)
#pragma unroll
                for (int k = 0; k < 4; k++)
                    gradient[r].at[k] += dy.at[r] * Unit::by_weight(x.at[k], w[r].at[k]);
        }
#pragma unroll
        for (int r = 0; r < 4; r++) store(sums + (down + r) * 32 + across, gradient[r]);
    }
};
