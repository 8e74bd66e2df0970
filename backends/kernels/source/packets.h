// Flag-in-data packets. Each is one 8-byte store, of 4 bytes of data below a flag, so a reader that
// sees the flag has the data, with no fence on either side.

// A thread moves two packets at a time.
#define UNIT_BYTES 8
#define STRIPE_UNITS (STRIPE_BYTES / UNIT_BYTES)
#define UNIT_BATCH 4

// It is never 0, which cleared packets have. The counts of one slot differ by multiples of 8.
INLINE u32 flag_of(u64 count) { return (u32)count | 1; }

INLINE u64 packet(u32 data, u32 flag) { return (u64)flag << 32 | data; }

INLINE bool has_flag(u64 packet, u32 flag) { return (u32)(packet >> 32) == flag; }

// The part of a message that a thread moves: it is one of `span` for the stripes of one of `blocks`.
typedef struct {
    u32 lane, span, member, blocks;
} Share;

INLINE u32 nth_unit(const Share &share, u32 nth) {
    u32 own = share.lane + nth * share.span;
    return (own / STRIPE_UNITS * share.blocks + share.member) * STRIPE_UNITS + own % STRIPE_UNITS;
}

#define EACH_BATCH(first) \
    KEEP_ROLLED for (u32 first = 0; nth_unit(share, first) * UNIT_BYTES < len; first += UNIT_BATCH)
#define EACH_IN_BATCH(nth) UNROLL for (u32 nth = 0; nth < UNIT_BATCH; nth++)

// Where a unit's first packet lies. Its second is PAIR_GAP further on, so that neighbouring threads
// access neighbouring words even where a pair takes two instructions.
#define PACKET_OF(unit) (2 * (unit) - (unit) % PAIR_GAP)

INLINE void store_unit(u64 *packets, u32 unit, u64 data, u32 flag) {
    store_system_pair(packets + PACKET_OF(unit), packet((u32)data, flag), packet((u32)(data >> 32), flag));
}

INLINE void pack(u64 *packets, u32 flag, const u8 *from, u32 len, const Share &share) {
    if (((u64)from | len) % UNIT_BYTES != 0) {
        KEEP_ROLLED for (u32 nth = 0, unit; (unit = nth_unit(share, nth)) * UNIT_BYTES < len; nth++) {
            u64 data = 0;
            UNROLL for (u32 byte = 0; byte < UNIT_BYTES; byte++) {
                data |= (u64)from[min(unit * UNIT_BYTES + byte, len - 1)] << 8 * byte;
            }
            store_unit(packets, unit, data, flag);
        }
        return;
    }
    EACH_BATCH(first) {
        u64 data[UNIT_BATCH];
        EACH_IN_BATCH(nth) {
            u32 unit = nth_unit(share, first + nth);
            data[nth] = unit * UNIT_BYTES < len ? ((const u64 *)from)[unit] : 0;
        }
        EACH_IN_BATCH(nth) {
            u32 unit = nth_unit(share, first + nth);
            if (unit * UNIT_BYTES < len) store_unit(packets, unit, data[nth], flag);
        }
    }
}

// Says whether the share had all arrived. `to` is aligned, and has room for whole units.
INLINE bool try_unpack(const u64 *packets, u32 flag, u8 *to, u32 len, const Share &share) {
    EACH_BATCH(first) {
        u64 low[UNIT_BATCH], high[UNIT_BATCH];
        EACH_IN_BATCH(nth) {
            u32 unit = nth_unit(share, first + nth);
            low[nth] = high[nth] = packet(0, flag);
            if (unit * UNIT_BYTES < len) load_system_pair(packets + PACKET_OF(unit), low[nth], high[nth]);
        }
        bool is_whole = true;
        EACH_IN_BATCH(nth) is_whole &= has_flag(low[nth], flag) & has_flag(high[nth], flag);
        if (!is_whole) return false;
        EACH_IN_BATCH(nth) {
            u32 unit = nth_unit(share, first + nth);
            if (unit * UNIT_BYTES < len) ((u64 *)to)[unit] = high[nth] << 32 | (u32)low[nth];
        }
    }
    return true;
}

// Whether no packet that is left in a slot can have the flag of one of the next messages. A clearing at
// `count` or later is the present call's, which not every block may have seen.
INLINE bool is_recent(u64 cleared, u64 count) { return count - cleared - 1 < 1u << 31; }

INLINE bool needs_clearing(const Link *link) {
    u64 count = link->count;
    return link->flags & OUTGOING && !is_recent(load_device(&link->state->cleared[count % RING_DEPTH]), count);
}

// Clears the slot of a message that is not packed. That message then publishes the clearing.
INLINE void clear_packets(u64 *packets, const Share &share) {
    KEEP_ROLLED for (u32 unit = share.lane; unit < SHORT_BYTES / UNIT_BYTES; unit += share.span) {
        store_unit(packets, unit, 0, 0);
    }
}

// A head is 8 packets: the length, the fingerprint, and what the flag leaves out of the count.
#define HEAD_PACKETS 8
// In the length: the payload is packets too.
#define IS_PACKED (1u << 31)

INLINE u32 head_word(const Call *call, const Message *message, u64 count, u32 nth) {
    u64 first = message->count, second = call->fingerprint[1], third = call->fingerprint[2];
    u64 pair = nth < 3 ? first : nth < 5 ? second : third;
    return nth == 0 ? message->len : nth == 7 ? (u32)(count >> 32) : (u32)(pair >> (nth + 1) % 2 * 32);
}
