// A chunk is what one access moves: a vector, or a single element in the lowest bits.
// Every size and lane is a constant once these are inlined.

#define VECTOR_BYTES 16

enum { SUM, PROD, MAX, MIN, AND, OR, XOR };
enum { KEEP, DIVIDE, MULTIPLY, AVERAGE };

// The operand of an average. `Average`, in the HAL, is the other side.
#define DIVISOR_OF(operand) ((u32)(operand) & 0x7fff)
#define IS_PARTIAL(operand) (((u32)(operand) & 0x8000) != 0)
#define EXPONENTS_OF(operand) ((operand) >> 16)
#define HEADROOM 20

typedef GLOBAL u8 *Buffer;

typedef struct {
    u32 words[4];
} Chunk;

INLINE void load_chunk(Chunk *chunk, Buffer address, u32 bytes) {
    ASSUME_GLOBAL(address);
    if (bytes == VECTOR_BYTES) {
        uint4 vector = *(GLOBAL uint4 *)address;
        chunk->words[0] = vector.x;
        chunk->words[1] = vector.y;
        chunk->words[2] = vector.z;
        chunk->words[3] = vector.w;
    } else if (bytes == 8) {
        u64 element = *(GLOBAL u64 *)address;
        chunk->words[0] = (u32)element;
        chunk->words[1] = (u32)(element >> 32);
    } else if (bytes == 4) {
        chunk->words[0] = *(GLOBAL u32 *)address;
    } else if (bytes == 2) {
        chunk->words[0] = *(GLOBAL u16 *)address;
    } else {
        chunk->words[0] = *address;
    }
}

INLINE u64 get_lane(const Chunk *chunk, u32 lane, u32 element_bytes) {
    if (element_bytes == 8) return chunk->words[2 * lane] | (u64)chunk->words[2 * lane + 1] << 32;
    u32 byte = lane * element_bytes;
    return (chunk->words[byte / 4] >> byte % 4 * 8) & (~0u >> (32 - 8 * element_bytes));
}

// Lanes are set in rising order, and `bits` has nothing above the element.
INLINE void set_lane(Chunk *chunk, u32 lane, u32 element_bytes, u64 bits) {
    u32 byte = lane * element_bytes;
    if (byte % 4 == 0) {
        chunk->words[byte / 4] = (u32)bits;
    } else {
        chunk->words[byte / 4] |= (u32)bits << byte % 4 * 8;
    }
    if (element_bytes == 8) chunk->words[2 * lane + 1] = (u32)(bits >> 32);
}

INLINE void store_chunk(const Chunk *chunk, Buffer address, u32 bytes) {
    ASSUME_GLOBAL(address);
    if (bytes == VECTOR_BYTES) {
        uint4 vector;
        vector.x = chunk->words[0];
        vector.y = chunk->words[1];
        vector.z = chunk->words[2];
        vector.w = chunk->words[3];
        *(GLOBAL uint4 *)address = vector;
    } else if (bytes == 8) {
        *(GLOBAL u64 *)address = get_lane(chunk, 0, 8);
    } else if (bytes == 4) {
        *(GLOBAL u32 *)address = chunk->words[0];
    } else if (bytes == 2) {
        *(GLOBAL u16 *)address = (u16)chunk->words[0];
    } else {
        *address = (u8)chunk->words[0];
    }
}
