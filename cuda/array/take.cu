// out[i] = source[places[i]], for values of one byte or of four.
#include "array/threads.cuh"

template <class T> __device__ void take(const T* source, const int* places, T* out, int count) {
    const int i = thread_number();
    if (i < count) out[i] = source[places[i]];
}

extern "C" __global__ void take_1(const unsigned char* source, const int* places,
                                  unsigned char* out, int count) {
    take(source, places, out, count);
}

extern "C" __global__ void take_4(const unsigned* source, const int* places, unsigned* out,
                                  int count) {
    take(source, places, out, count);
}
