// The locally connected layer. No weight is used twice, so the passes stream them.
#pragma once
#include "layers/layer.cuh"
#include "layers/window.cuh"

// Weights lie as (link, kernel row, kernel column, position) and then biases as (map, position),
// so that neighbouring units read neighbouring weights. SPARE_AT has room for a copy of In.
template <class In, class Out, class Links, class Down, class Across, int START, int STOP,
          int RECORD_AT, int SPARE_AT>
struct Local : QuadTiles<START, STOP> {
    static constexpr int POSITIONS = Out::HEIGHT * Out::WIDTH, AREA = Down::SIZE * Across::SIZE;
    static constexpr int TAPS = Links::COUNT * AREA, DELTAS_AT = RECORD_AT + In::FLOATS;

    static constexpr int index(int tap, int row, int column) {
        return tap * POSITIONS + row * Out::WIDTH + column;
    }
    static __device__ __forceinline__ float weight(const Block& block, int index) {
        return *block.weight<START, STOP>(START + index);
    }

    // The input that a tap of the unit at (row, column) sees.
    static __device__ __forceinline__ int input(int link, int i, int j, int row, int column) {
        const int r = Down::input(row, i), c = Across::input(column, j);
        const bool padding = Down::is_padding(r) || Across::is_padding(c);
        return padding ? In::ZERO : In::index(Links::source(link), r, c);
    }

    // A weight's gradient for one sample is x[input] * dy[output].
    struct Factors { int input, output; };

    static __device__ __forceinline__ Factors factors(int index) {
        const unsigned own = index - START, tap = own / POSITIONS, position = own % POSITIONS;
        const int row = position / Out::WIDTH, column = position % Out::WIDTH, link = tap / AREA;
        if (tap >= TAPS + Out::MAPS) return {In::ZERO, 0};  // It only fills the last sector.
        if (tap >= TAPS) return {In::ONE, Out::index(tap - TAPS, row, column)};
        return {input(link, tap % AREA / Across::SIZE, tap % Across::SIZE, row, column),
                Out::index(Links::target(link), row, column)};
    }

    static __device__ __forceinline__ void prepare(const Block& block) {
        In::set_constants(block, 1.0f);
    }

    static __device__ __forceinline__ void forward(const Block& block) {
        for_each<Out::UNITS, 1>([&](unsigned unit) {
            const int map = unit / POSITIONS;
            const int row = unit % POSITIONS / Out::WIDTH, column = unit % Out::WIDTH;
            float sum = weight(block, index(TAPS + map, row, column));
#pragma unroll 1
            for (int link = Links::first(map); link < Links::first(map + 1); link++)
#pragma unroll(AREA <= 25 ? AREA : 8)
                for (int k = 0; k < AREA; k++) {
                    const int x = input(link, k / Across::SIZE, k % Across::SIZE, row, column);
                    sum += weight(block, index(link * AREA + k, row, column)) * In::in(block)[x];
                }
            Out::activate(block, Out::index(map, row, column), sum);
        });
    }

    // One thread owns each input and gathers from the windows that cover it.
    static __device__ __forceinline__ void input_gradient(const Block& block) {
        constexpr int COVERS = Down::COVERS * Across::COVERS;
        for_each<In::UNITS, 1>([&](unsigned unit) {
            const int map = unit / (In::HEIGHT * In::WIDTH);
            const int r = unit / In::WIDTH % In::HEIGHT, c = unit % In::WIDTH;
            float sum = 0.0f;
#pragma unroll 1
            for (int n = Links::first_reader(map); n < Links::first_reader(map + 1); n++) {
                // Only these depend on the link, so the compiler works out the rest once.
                const int link = Links::reader(n);
                const float* kernels = block.weight<START, STOP>(START + index(link * AREA, 0, 0));
                const float* dy = Out::in(block) + Out::index(Links::target(link), 0, 0);
#pragma unroll(COVERS <= 25 ? COVERS : 8)
                for (int k = 0; k < COVERS; k++) {
                    const int i = Down::tap(r, k / Across::COVERS);
                    const int j = Across::tap(c, k % Across::COVERS);
                    const int row = Down::output(r, i), column = Across::output(c, j);
                    // A window that is not there loads all the same: a branch would make each
                    // load wait for the one before.
                    const bool seen = i < Down::SIZE && j < Across::SIZE && row >= 0 && column >= 0;
                    const float w = kernels[seen ? index(i * Across::SIZE + j, row, column) : 0];
                    sum += w * (seen ? dy[Out::index(0, row, column)] : 0.0f);
                }
            }
            In::set_delta(block, In::index(map, r, c), sum);
        });
    }

    // The deltas need the old weights and replace the inputs, which the update needs: hence a copy.
    template <class Optimizer>
    static __device__ __forceinline__ void backward(const Block& block, const Step& step) {
        float* x = In::HAS_DELTA ? block.shared + SPARE_AT : In::in(block);
        if constexpr (!Optimizer::LEARNS) {
            copy<In::FLOATS>(step.record + RECORD_AT, In::in(block));
            copy<Out::FLOATS>(step.record + DELTAS_AT, Out::in(block));
        } else if constexpr (In::HAS_DELTA) {
            copy<In::FLOATS>(x, In::in(block));
        }
        if constexpr (In::HAS_DELTA) {
            __syncthreads();
            input_gradient(block);
        }
        if constexpr (Optimizer::LEARNS) {
            if constexpr (In::HAS_DELTA) __syncthreads();
            update_all<Optimizer, START, STOP>(block, step.coefficients, [&](int index) {
                Quad gradient;
#pragma unroll
                for (int k = 0; k < 4; k++) {
                    const Factors of = factors(index + k);
                    gradient.at[k] = x[of.input] * Out::in(block)[of.output];
                }
                return gradient;
            });
        }
    }

    // A lane's weights lie a warp apart here, so that the warp reads neighbouring factors.
    static __device__ __forceinline__ void add_up(int tile, const Batch& batch, float* sums) {
        const int lane = threadIdx.x % WARP;
        Factors of[4];
        float gradient[4] = {};
#pragma unroll
        for (int k = 0; k < 4; k++) of[k] = factors(START + (4 * tile + k) * WARP + lane);
#pragma unroll 4
        for (int sample = threadIdx.x / WARP; sample < batch.samples; sample += WARPS) {
            const float* record = batch.records + size_t(sample) * RECORD;
#pragma unroll
            for (int k = 0; k < 4; k++)
                gradient[k] += record[RECORD_AT + of[k].input] * record[DELTAS_AT + of[k].output];
        }
#pragma unroll
        for (int k = 0; k < 4; k++) sums[k * WARP + lane] = gradient[k];
    }
};
