// Sliding windows over activations laid out as (maps, height, width, samples), and padded.
//
// Sizes arrive at run time, so one compilation serves every network. Each thread owns what it
// writes and gathers what it needs: scattering would take atomics, whose order would change the
// sums from run to run. LANES, 4 or 1, is defined first and divides the number of samples.
#include "array/threads.cuh"

// Neighbouring samples that travel as one access and share all index arithmetic.
struct alignas(4 * LANES) Pack {
    float at[LANES];

    __device__ void add(const Pack& x, float factor = 1.0f) {
        for (int k = 0; k < LANES; k++) at[k] += factor * x.at[k];
    }
};

struct Range { int first, stop; };

// Tap t of the window at `position` reads unit position * stride + t.
struct Axis {
    int length, positions, taps, stride;

    __device__ int unit(int position, int tap) const { return position * stride + tap; }
    __device__ int tap(int position, int u) const { return u - unit(position, 0); }
    // The positions whose window covers a unit.
    __device__ Range covering(int u) const {
        return {max(0, u - taps + stride) / stride, min(positions, u / stride + 1)};
    }
};

struct Place { int row, map, column, pack; };

struct Window {
    Axis down, across;
    int inputs, outputs, packs;

    __device__ int area() const { return down.taps * across.taps; }
    __device__ int input(int row, int map, int column, int pack) const {
        return ((map * down.length + row) * across.length + column) * packs + pack;
    }
    __device__ int output(int row, int map, int column, int pack) const {
        return ((map * down.positions + row) * across.positions + column) * packs + pack;
    }
    // Tap (i, j) of input map or kernel `k`.
    __device__ int tap(int k, int i, int j) const { return (k * down.taps + i) * across.taps + j; }
    // In the matrix of windows, (inputs * taps, positions, samples).
    __device__ int lowered(int tap, int row, int column, int pack) const {
        return ((tap * down.positions + row) * across.positions + column) * packs + pack;
    }
    // This thread's place among (maps, height, width, packs); its map may be past the last.
    __device__ Place place(int height, int width) const {
        const int i = thread_number(), unit = i / packs, line = unit / width;
        return {line % height, line / height, unit % width, i % packs};
    }
};

extern "C" __global__ void im2col(const int* sizes, const float* x, float* columns) {
    const Window w = *(const Window*)sizes;
    const auto [row, map, column, pack] = w.place(w.down.positions, w.across.positions);
    if (map >= w.inputs) return;
    for (int i = 0; i < w.down.taps; i++)
        for (int j = 0; j < w.across.taps; j++) {
            const int r = w.down.unit(row, i), c = w.across.unit(column, j);
            const Pack value = ((const Pack*)x)[w.input(r, map, c, pack)];
            ((Pack*)columns)[w.lowered(w.tap(map, i, j), row, column, pack)] = value;
        }
}

extern "C" __global__ void col2im(const int* sizes, const float* columns, float* x) {
    const Window w = *(const Window*)sizes;
    const auto [r, map, c, pack] = w.place(w.down.length, w.across.length);
    if (map >= w.inputs) return;
    const Range rows = w.down.covering(r), across = w.across.covering(c);
    Pack sum = {};
    for (int row = rows.first; row < rows.stop; row++)
        for (int column = across.first; column < across.stop; column++) {
            const int tap = w.tap(map, w.down.tap(row, r), w.across.tap(column, c));
            sum.add(((const Pack*)columns)[w.lowered(tap, row, column, pack)]);
        }
    ((Pack*)x)[thread_number()] = sum;
}

// A connection table lists its kernels by output map. Kernel k reads input map sources[k] and feeds
// output map targets[k]; output map m has the kernels from first[m] up to first[m + 1].
extern "C" __global__ void table_forward(const int* sizes, const int* first, const int* sources,
                                         const float* x, const float* weight, float* y) {
    const Window w = *(const Window*)sizes;
    const auto [row, map, column, pack] = w.place(w.down.positions, w.across.positions);
    if (map >= w.outputs) return;
    Pack sum = {};
    for (int k = first[map]; k < first[map + 1]; k++)
        for (int i = 0; i < w.down.taps; i++)
            for (int j = 0; j < w.across.taps; j++) {
                const int r = w.down.unit(row, i), c = w.across.unit(column, j);
                sum.add(((const Pack*)x)[w.input(r, sources[k], c, pack)], weight[w.tap(k, i, j)]);
            }
    ((Pack*)y)[thread_number()] = sum;
}

// Input map m is read by the kernels readers[first[m]] up to readers[first[m + 1]].
extern "C" __global__ void table_input_gradient(const int* sizes, const int* first,
                                                const int* readers, const int* targets,
                                                const float* dy, const float* weight, float* dx) {
    const Window w = *(const Window*)sizes;
    const auto [r, map, c, pack] = w.place(w.down.length, w.across.length);
    if (map >= w.inputs) return;
    const Range rows = w.down.covering(r), across = w.across.covering(c);
    Pack sum = {};
    for (int n = first[map]; n < first[map + 1]; n++) {
        const int k = readers[n], target = targets[k];
        for (int row = rows.first; row < rows.stop; row++)
            for (int column = across.first; column < across.stop; column++) {
                const int tap = w.tap(k, w.down.tap(row, r), w.across.tap(column, c));
                sum.add(((const Pack*)dy)[w.output(row, target, column, pack)], weight[tap]);
            }
    }
    ((Pack*)dx)[thread_number()] = sum;
}

// A group of lanes sums one weight's gradient over one output row, into (rows, weights). Groups
// side by side take the taps of one kernel, so they find each other's operands in L1.
extern "C" __global__ void table_kernel_gradient(const int* sizes, const int* sources,
                                                 const int* targets, const float* x,
                                                 const float* dy, float* sums, int weights,
                                                 int lanes) {
    const Window w = *(const Window*)sizes;
    const LaneGroup group(lanes);
    const int row = group.number / weights, tap = group.number % weights, k = tap / w.area();
    const int r = w.down.unit(row, tap % w.area() / w.across.taps), j = tap % w.across.taps;
    float sum = 0.0f;
    if (row < w.down.positions)
        for (int n = group.lane; n < w.across.positions * w.packs; n += lanes) {
            const int column = n / w.packs, pack = n % w.packs, c = w.across.unit(column, j);
            const Pack a = ((const Pack*)x)[w.input(r, sources[k], c, pack)];
            const Pack b = ((const Pack*)dy)[w.output(row, targets[k], column, pack)];
            for (int s = 0; s < LANES; s++) sum += a.at[s] * b.at[s];
        }
    sum = group.fold<op::add<float, float>>(sum);
    if (row < w.down.positions && group.lane == 0) sums[group.number] = sum;
}
