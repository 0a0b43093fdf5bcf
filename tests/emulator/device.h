// What NVRTC gives a kernel, for g++. Nothing is included: NVRTC has no standard headers either,
// and builds stay quick.

#define __global__
#define __device__
#define __constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) alignas(bytes)

typedef __SIZE_TYPE__ size_t;
struct dim3 { unsigned x, y, z; };

extern "C" {
extern const dim3 threadIdx, blockIdx, blockDim, gridDim;  // Constant as far as one fiber can tell.
[[noreturn]] void emulator_fail(const char* message);
void emulator_barrier(int line);
const unsigned* emulator_exchange(unsigned mask, unsigned value, int line);
void* emulator_shared(const void* declaration, size_t bytes);

float expf(float), logf(float), tanhf(float), sqrtf(float), floorf(float), ceilf(float);
float fabsf(float), fmaxf(float, float), fminf(float, float);
}

inline float __fdividef(float a, float b) { return a / b; }
inline float __expf(float x) { return expf(x); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
template <class T> T __ldg(const T* address) { return *address; }

// A GPU faults on a vector access that is not aligned to its size. A CPU has to be told to.
template <class T> const T& aligned(const T& vector) {
    if ((size_t)&vector % sizeof(T)) emulator_fail("misaligned vector access");
    return vector;
}
struct alignas(16) float4 {
    float x, y, z, w;
    float4() = default;
    float4(float x, float y, float z, float w) : x(x), y(y), z(z), w(w) {}
    float4(const float4& v) { __builtin_memcpy(this, &aligned(v), 16); }
    void operator=(const float4& v) { aligned(*this), __builtin_memcpy(this, &aligned(v), 16); }
};
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

inline void __syncthreads(int line = __builtin_LINE()) { emulator_barrier(line); }
inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
    emulator_exchange(mask, 0, line);
}

namespace emulator {

inline int lane() {
    return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32;
}

template <class T> T shuffle(unsigned mask, T value, int source, int line) {
    if (!(mask >> source & 1)) emulator_fail("a shuffle reads a lane outside its mask");
    const unsigned* values = emulator_exchange(mask, __builtin_bit_cast(unsigned, value), line);
    return __builtin_bit_cast(T, values[source]);
}

// Like the driver, take each parameter's size from the kernel and trust the caller for the rest.
template <size_t... I> struct Call {
    template <class... P> static void run(void (*kernel)(P...), const size_t* slots, int count) {
        if constexpr (sizeof...(I) < sizeof...(P)) {
            Call<I..., sizeof...(I)>::run(kernel, slots, count);
        } else {
            if (count != sizeof...(P)) emulator_fail("wrong number of arguments");
            kernel(*(const P*)&slots[I]...);
        }
    }
};

}  // namespace emulator

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int line = __builtin_LINE()) {
    return emulator::shuffle(mask, value, emulator::lane() ^ bits, line);
}

#define EMULATOR_ENTRY(kernel)                                               \
    extern "C" void emulator_entry_##kernel(const size_t* slots, int count) { \
        emulator::Call<>::run(kernel, slots, count);                         \
    }
