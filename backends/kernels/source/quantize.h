// The kernel for quantized copies. `Quantization`, in the HAL, gives the form, and `Launch::quantize`
// says what the arguments are.
//
// A thread does one group of elements, so that neighbours store neighbouring bytes. It reads the
// whole of its block to find the scale, which spares the threads any exchange.

#define BLOCK 32
#define GROUP 8
#define INFINITE_CODE 0x7eu
#define F32_ONE 0x3f800000u
#define EACH_IN_GROUP UNROLL for (u32 lane = 0; lane < GROUP; lane++)

enum { PLAIN_F32, PLAIN_F16, PLAIN_BF16 };

typedef struct {
    u64 count;
    // So many groups are whole, and aligned in every plain buffer.
    u64 vectors;
    u32 type, mantissa_bits;
    // The bits of two f32s.
    u32 most_steps, largest;
} Form;

// How many elements a group has.
INLINE u32 length_of(const Form *form, u64 group) {
    return (u32)min(form->count - min(group * GROUP, form->count), (u64)GROUP);
}

// Gives the bits of f32s, with zeros past the end.
INLINE void load_plain(u32 *values, const Form *form, Buffer source, u64 group) {
    Chunk chunks[2];
    u32 length = length_of(form, group);
    if (form->type == PLAIN_F32) {
        source += group * GROUP * 4;
        if (group < form->vectors) {
            load_chunk(chunks, source, VECTOR_BYTES);
            load_chunk(chunks + 1, source + VECTOR_BYTES, VECTOR_BYTES);
            EACH_IN_GROUP values[lane] = (u32)get_lane(chunks + lane / 4, lane % 4, 4);
        } else {
            EACH_IN_GROUP values[lane] = lane < length ? ((GLOBAL u32 *)source)[lane] : 0;
        }
        return;
    }
    source += group * GROUP * 2;
    if (group < form->vectors) {
        load_chunk(chunks, source, VECTOR_BYTES);
        EACH_IN_GROUP values[lane] = (u32)get_lane(chunks, lane, 2);
    } else {
        EACH_IN_GROUP values[lane] = lane < length ? ((GLOBAL u16 *)source)[lane] : 0;
    }
    if (form->type == PLAIN_F16) {
        EACH_IN_GROUP values[lane] = f32_to_bits(widen_f16((u16)values[lane]));
    } else {
        EACH_IN_GROUP values[lane] <<= 16;
    }
}

// Takes the bits of elements.
INLINE void store_plain(const u32 *elements, const Form *form, Buffer destination, u64 group) {
    Chunk chunks[2];
    u32 length = length_of(form, group);
    ASSUME_GLOBAL(destination);
    if (form->type == PLAIN_F32) {
        destination += group * GROUP * 4;
        if (group < form->vectors) {
            EACH_IN_GROUP set_lane(chunks + lane / 4, lane % 4, 4, elements[lane]);
            store_chunk(chunks, destination, VECTOR_BYTES);
            store_chunk(chunks + 1, destination + VECTOR_BYTES, VECTOR_BYTES);
        } else {
            EACH_IN_GROUP if (lane < length) ((GLOBAL u32 *)destination)[lane] = elements[lane];
        }
        return;
    }
    destination += group * GROUP * 2;
    if (group < form->vectors) {
        EACH_IN_GROUP set_lane(chunks, lane, 2, elements[lane]);
        store_chunk(chunks, destination, VECTOR_BYTES);
    } else {
        EACH_IN_GROUP if (lane < length) ((GLOBAL u16 *)destination)[lane] = (u16)elements[lane];
    }
}

INLINE u32 scale_of(const Form *form, Buffer source, u64 block) {
    u32 largest = 0, values[GROUP];
    KEEP_ROLLED for (u32 nth = 0; nth < BLOCK / GROUP; nth++) {
        load_plain(values, form, source, block * (BLOCK / GROUP) + nth);
        EACH_IN_GROUP {
            u32 magnitude = values[lane] & F32_MAGNITUDE;
            largest = max(largest, magnitude < F32_INFINITY ? magnitude : 0u);
        }
    }
    // The difference of the bits has the quotient's exponent, which the addition rounds up.
    return (u32)max((i32)(largest - (form->most_steps - F32_ONE - 0x7fffff)) >> 23, 1);
}

INLINE u32 encode(const Form *form, u32 value, u32 scale) {
    u32 magnitude = value & F32_MAGNITUDE, smallest_normal = F32_ONE + (form->mantissa_bits << 23);
    float steps = f32_from_bits(magnitude) * f32_from_bits(2 * F32_ONE - (scale << 23));
    u32 finite = round_to_format(steps, 8, form->mantissa_bits, smallest_normal, f32_from_bits(form->most_steps));
    u32 code = value >> 31 << 7 | (magnitude < F32_INFINITY ? finite : INFINITE_CODE);
    return magnitude > F32_INFINITY ? INFINITE_CODE + 1 : code;
}

// Gives the bits of an f32.
INLINE u32 decode(const Form *form, u32 signed_code, u32 scale) {
    u32 code = signed_code & 0x7f, bits = form->mantissa_bits;
    float steps = code >> bits == 0 ? (float)code : f32_from_bits((code << (23 - bits)) + ((126 + bits) << 23));
    u32 finite = min(f32_to_bits(steps * f32_from_bits(scale << 23)), form->largest);
    u32 value = signed_code >> 7 << 31 | (code < INFINITE_CODE ? finite : F32_INFINITY);
    return code > INFINITE_CODE ? F32_NAN : value;
}

INLINE void quantize_group(const FoldArgs *args, const Form *form, bool is_source_plain, u32 plain_destinations,
                           u64 group) {
    Buffer source = args->sources[0];
    u64 block = group / (BLOCK / GROUP);
    u32 length = length_of(form, group), scale, values[GROUP];
    Chunk codes;
    if (is_source_plain) {
        scale = scale_of(form, source, block);
        load_plain(values, form, source, group);
        EACH_IN_GROUP set_lane(&codes, lane, 1, encode(form, values[lane], scale));
    } else {
        scale = source[form->count + block];
        // A short group's last bytes are scales or padding, and are not used.
        load_chunk(&codes, source + group * GROUP, GROUP);
    }

    if (plain_destinations != 0) {
        EACH_IN_GROUP values[lane] = decode(form, (u32)get_lane(&codes, lane, 1), scale);
        if (form->type == PLAIN_F16) {
            EACH_IN_GROUP values[lane] = narrow_f16(f32_from_bits(values[lane]));
        } else if (form->type == PLAIN_BF16) {
            EACH_IN_GROUP values[lane] >>= 16;
        }
    }
    KEEP_ROLLED for (u32 index = 0; index < args->destination_count; index++) {
        Buffer first = args->destinations[0];
        Buffer destination = index == 0 ? first : later_destination(args, index);
        ASSUME_GLOBAL(destination);
        if (index < plain_destinations) {
            store_plain(values, form, destination, group);
            continue;
        }
        if (length == GROUP) {
            store_chunk(&codes, destination + group * GROUP, GROUP);
        } else {
            EACH_IN_GROUP if (lane < length) destination[group * GROUP + lane] = (u8)get_lane(&codes, lane, 1);
        }
        if (group % (BLOCK / GROUP) == 0) destination[form->count + block] = (u8)scale;
        if (group == 0) {
            u64 used = form->count + (form->count + BLOCK - 1) / BLOCK;
            KEEP_ROLLED for (; used % 8 != 0; used++) destination[used] = 0;
        }
    }
}

KERNEL void quantize(PARAMETERS) {
    FoldArgs args = ARGS_FROM_PARAMETERS;
    Form form = {count, vectors, (u32)finish, (u32)(finish >> 32), (u32)operand, (u32)(operand >> 32)};
    u64 threads = THREAD_COUNT;
    KEEP_ROLLED for (u64 group = THREAD_INDEX; group * GROUP < count; group += threads) {
        quantize_group(&args, &form, op != 0, (u32)head, group);
    }
}
