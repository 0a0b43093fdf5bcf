// Addressing for the generated element-wise kernels. A thread owns one element of every array.
#pragma once
#include "array/threads.cuh"

// One number for each axis, the innermost first. AXES, a multiple of 4, is defined first.
struct alignas(16) Axes { int at[AXES]; };

// `layout` holds the shape, and then each array's strides in elements.
struct Element {
    const Axes* strides;
    Axes place = {};
    bool exists;

    __device__ explicit Element(const int* layout) : strides((const Axes*)layout + 1) {
        const Axes shape = *(const Axes*)layout;
        unsigned rest = thread_number();
        unsigned size = 1;
        for (int axis = 0; axis < AXES; axis++) size *= shape.at[axis];
        exists = rest < size;
        // Division is slow, and most arrays have their axes merged into one or two.
#pragma unroll
        for (int axis = 0; axis < AXES; axis++) {
            const bool outermost = axis == AXES - 1 || shape.at[(axis + 1) % AXES] == 1;
            const unsigned above = outermost ? 0 : rest / shape.at[axis];
            place.at[axis] = rest - above * shape.at[axis];
            rest = above;
        }
    }

    __device__ int in(int array) const {
        const Axes stride = strides[array];
        int offset = 0;
        for (int axis = 0; axis < AXES; axis++) offset += place.at[axis] * stride.at[axis];
        return offset;
    }
};
