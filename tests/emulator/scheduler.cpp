// Runs a grid on one CPU thread. Each CUDA thread is a fiber that runs alone until its next barrier
// or shuffle. Blocks, warps and lanes take their turns in an order drawn afresh each time, and a
// warp runs as far ahead as it may, so code that depends on any order gives itself away.

#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

struct dim3 { unsigned x, y, z; };
typedef void (*Entry)(const size_t* slots, int count);

// Saves the callee-saved registers on this stack, stores its top, and resumes another.
extern "C" void switch_stack(void** save, void* resume) asm("emulator_switch_stack");
#if defined(__x86_64__)
constexpr int SAVED_WORDS = 8, RETURN_WORD = 6;
asm(R"(.text
emulator_switch_stack:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi); mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret)");
#elif defined(__aarch64__)
constexpr int SAVED_WORDS = 20, RETURN_WORD = 11;
asm(R"(.text
.p2align 2
emulator_switch_stack:
    sub sp, sp, #160
    stp x19, x20, [sp, #0]
    stp x21, x22, [sp, #16]
    stp x23, x24, [sp, #32]
    stp x25, x26, [sp, #48]
    stp x27, x28, [sp, #64]
    stp x29, x30, [sp, #80]
    stp d8, d9, [sp, #96]
    stp d10, d11, [sp, #112]
    stp d12, d13, [sp, #128]
    stp d14, d15, [sp, #144]
    mov x2, sp
    str x2, [x0]
    mov sp, x1
    ldp x19, x20, [sp, #0]
    ldp x21, x22, [sp, #16]
    ldp x23, x24, [sp, #32]
    ldp x25, x26, [sp, #48]
    ldp x27, x28, [sp, #64]
    ldp x29, x30, [sp, #80]
    ldp d8, d9, [sp, #96]
    ldp d10, d11, [sp, #112]
    ldp d12, d13, [sp, #128]
    ldp d14, d15, [sp, #144]
    add sp, sp, #160
    ret)");
#else
#error "The emulator switches fibers on x86-64 and AArch64 only."
#endif

extern "C" {
dim3 threadIdx, blockIdx, blockDim, gridDim;
}

namespace {

constexpr size_t STACK = 65536 + 320;  // Not a power of two, or all stacks share one cache set.
constexpr size_t REGION = 1 << 18, GUARD = 1 << 16;
constexpr int MAX_THREADS = 1024, MAX_REGIONS = 16;
constexpr int POISON = 0xFF;  // NaN as a float, -1 as an int.

enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE };
struct Fiber { void* top; dim3 index; State state; int line; unsigned mask, value; };
struct Region { const void* declaration; char* end; size_t bytes; };

Fiber fibers[MAX_THREADS], *current, *queue[33], **next_in_queue;
Region regions[MAX_REGIONS];  // Shared memory, each array against a guard page; 0 is the dynamic.
int regions_used, threads, argument_count;
size_t shared_left;
unsigned exchanged[32];
char* stacks;
void* scheduler_top;
Entry entry;
const size_t* arguments;
sigjmp_buf escape;
const char* failure;
unsigned long long random_state;

[[noreturn]] void fail(const char* message) {
    failure = message;
    siglongjmp(escape, 1);
}

unsigned random_below(unsigned limit) {
    random_state = random_state * 6364136223846793005ULL + 1442695040888963407ULL;
    return (random_state >> 32) * limit >> 32;
}

void permute(int* order, int count) {
    for (int i = 0; i < count; i++) {
        int j = random_below(i + 1);
        order[i] = order[j];
        order[j] = i;
    }
}

char* reserve(size_t bytes, int protection) {
    return (char*)mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

void reserve_memory() {
    stacks = reserve(STACK * MAX_THREADS, PROT_READ | PROT_WRITE);
    for (Region& region : regions) {
        char* start = reserve(GUARD + REGION + GUARD, PROT_NONE) + GUARD;
        mprotect(start, REGION, PROT_READ | PROT_WRITE);
        region.end = start + REGION;
    }
}

// An array starts on a multiple of 16 bytes, so up to 15 spare bytes follow it.
char* start_of(const Region& region) { return region.end - (region.bytes + 15) / 16 * 16; }

void* open_region(const void* declaration, size_t bytes) {
    if (bytes > shared_left) fail("too much shared memory");
    if (regions_used == MAX_REGIONS) fail("too many shared arrays");
    shared_left -= bytes;
    Region& region = regions[regions_used++];
    region.declaration = declaration;
    region.bytes = bytes;
    memset(start_of(region) - 256, POISON, region.end - start_of(region) + 256);
    return start_of(region);
}

void check_margins(const Region& region) {
    char* start = start_of(region);
    for (char* byte = start - 256; byte < region.end; byte++) {
        if (byte == start) byte += region.bytes;
        if (byte < region.end && *byte != (char)POISON) fail("write outside a shared array");
    }
}

// Hands the CPU straight to the next lane in the queue; the last one returns to the scheduler.
inline void resume_next(void** save) {
    current = *next_in_queue++;
    if (current) threadIdx = current->index;
    switch_stack(save, current ? current->top : scheduler_top);
}

inline void wait(State state, int line) {
    current->state = state;
    current->line = line;
    resume_next(&current->top);
}

void run_thread() {
    entry(arguments, argument_count);
    wait(DONE, 0);
}

// Lets go the lanes whose whole mask has reached the same shuffle. False if none was waiting.
bool finish_shuffles(Fiber* warp, int lanes) {
    unsigned waiting = 0, released = 0;
    for (int lane = 0; lane < lanes; lane++) {
        if (warp[lane].state == AT_SHUFFLE) waiting |= 1u << lane;
        exchanged[lane] = warp[lane].value;
    }
    for (int lane = 0; lane < lanes; lane++) {
        Fiber& first = warp[lane];
        if (first.state != AT_SHUFFLE || first.mask & ~waiting) continue;
        unsigned together = 0;
        for (int other = 0; other < lanes; other++)
            if (warp[other].line == first.line && warp[other].mask == first.mask)
                together |= 1u << other;
        if (!(first.mask >> lane & 1) || first.mask & ~together) continue;
        for (int other = 0; other < lanes; other++)
            if (first.mask >> other & 1) warp[other].state = READY;
        released |= first.mask;
    }
    if (waiting && !released) fail("divergent shuffle: not every lane of the mask reached it");
    return waiting;
}

void run_warp(Fiber* warp, int lanes) {
    do {
        // XOR with a random number puts any two lanes in either order equally often.
        int flip = random_below(32), count = 0;
        for (int turn = 0; turn < 32; turn++) {
            int lane = turn ^ flip;
            if (lane < lanes && warp[lane].state == READY) queue[count++] = &warp[lane];
        }
        queue[count] = nullptr;
        next_in_queue = queue;
        resume_next(&scheduler_top);
    } while (finish_shuffles(warp, lanes));
}

dim3 unravel(unsigned i, dim3 size) {
    return {i % size.x, i / size.x % size.y, i / size.x / size.y};
}

void run_block() {
    for (int i = 0; i < threads; i++) {
        void** top = (void**)(stacks + (i + 1) * STACK) - SAVED_WORDS;
        top[RETURN_WORD] = (void*)run_thread;
        fibers[i].top = top;
        fibers[i].state = READY;
    }
    for (int warps = (threads + 31) / 32, order[32] = {};;) {
        permute(order, warps);
        for (int turn = 0; turn < warps; turn++) {
            int first = order[turn] * 32;
            run_warp(fibers + first, threads - first < 32 ? threads - first : 32);
        }
        State state = fibers[0].state;
        for (int i = 0; i < threads; i++) {
            if (fibers[i].state != state || fibers[i].line != fibers[0].line)
                fail("divergent barrier: not every thread of the block reached it");
            fibers[i].state = READY;
        }
        if (state == DONE) break;
    }
    for (int i = 0; i < regions_used; i++) check_margins(regions[i]);
}

}  // namespace

extern "C" {

[[noreturn]] void emulator_fail(const char* message) { fail(message); }

void emulator_barrier(int line) { wait(AT_BARRIER, line); }

const unsigned* emulator_exchange(unsigned mask, unsigned value, int line) {
    current->mask = mask;
    current->value = value;
    wait(AT_SHUFFLE, line);
    return exchanged;
}

void* emulator_shared(const void* declaration, size_t bytes) {
    for (int i = 0; i < regions_used; i++)
        if (regions[i].declaration == declaration) return start_of(regions[i]);
    return open_region(declaration, bytes);
}

// Returns null, or what went wrong.
const char* emulator_launch(Entry kernel, const dim3* sizes, size_t dynamic_bytes,
                            size_t shared_limit, const size_t* slots, int count, size_t seed) {
    if (!stacks) reserve_memory();
    entry = kernel, arguments = slots, argument_count = count, random_state = seed;
    gridDim = sizes[0], blockDim = sizes[1];
    threads = blockDim.x * blockDim.y * blockDim.z;
    for (int i = 0; i < threads; i++) fibers[i].index = unravel(i, blockDim);
    int blocks = gridDim.x * gridDim.y * gridDim.z;
    int* order = (int*)calloc(blocks, sizeof(int));
    permute(order, blocks);

    struct sigaction trap = {}, previous_segv, previous_bus;
    trap.sa_handler = [](int) { fail("access outside a buffer"); };
    trap.sa_flags = SA_NODEFER;
    sigaction(SIGSEGV, &trap, &previous_segv);
    sigaction(SIGBUS, &trap, &previous_bus);
    failure = nullptr;
    if (!sigsetjmp(escape, 0)) {
        for (int turn = 0; turn < blocks; turn++) {
            blockIdx = unravel(order[turn], gridDim);
            regions_used = 0, shared_left = shared_limit;
            open_region(nullptr, dynamic_bytes);
            run_block();
        }
    }
    sigaction(SIGSEGV, &previous_segv, nullptr);
    sigaction(SIGBUS, &previous_bus, nullptr);
    free(order);
    return failure;
}
}
