// Finds two blocks of one launch that touch the same element, one of them to write it. A GPU runs
// blocks at once and the scheduler one after another, so their results would never show that.
//
// With -fsanitize=thread, g++ calls a hook before each access. These stand in for its library.

namespace {

// What has happened to an element: nothing (0), or (block + 1) * 2 + whether it wrote, or this.
constexpr unsigned READ_BY_SEVERAL = ~1u;

struct Buffer { size_t start, bytes, shift; unsigned* history; };  // An element has 1 << shift bytes.

Buffer* buffers;
int buffer_count;

void record(unsigned& history, bool writes) {
    const unsigned own = 2 * (1 + blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z));
    if (!history || (history & ~1u) == own) history |= own | writes;
    else if (history & 1 && writes) fail("conflict: two blocks write the same element");
    else if (history & 1 || writes) fail("conflict: one block writes what another reads");
    else history = READ_BY_SEVERAL;
}

inline void touch(size_t address, size_t bytes, bool writes) {
    for (const Buffer* buffer = buffers; buffer < buffers + buffer_count; buffer++) {
        const size_t offset = address - buffer->start;
        if (offset >= buffer->bytes) continue;
        for (size_t at = offset; at < offset + bytes && at < buffer->bytes; at += 1 << buffer->shift)
            record(buffer->history[at >> buffer->shift], writes);
        return;
    }
}

}  // namespace

#define HOOKS(bytes)                                                        \
    void __tsan_read##bytes(size_t address) { touch(address, bytes, false); } \
    void __tsan_write##bytes(size_t address) { touch(address, bytes, true); }

extern "C" {

HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(size_t address, size_t bytes) { touch(address, bytes, false); }
void __tsan_write_range(size_t address, size_t bytes) { touch(address, bytes, true); }
void __tsan_init() {}

// The buffers of the next launch, each with a history of zeros.
void emulator_watch(Buffer* given, int count) { buffers = given, buffer_count = count; }
}
