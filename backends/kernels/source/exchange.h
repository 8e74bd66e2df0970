// An exchange: a Take waits for messages and for free slots, folds follow, and a Give passes both on.
// Each block does that for its own channels. Each message has some of its threads, side by side.

// Short messages are unpacked into shared memory, if a block has one stripe of each and they are few.
#define STAGED_MESSAGES 8
__shared__ uint4 staged[STAGED_MESSAGES][STRIPE_BYTES / sizeof(uint4)];

#define EACH_MESSAGE(index)                                                                          \
    KEEP_ROLLED for (u32 index = threadIdx.x >> take->span_log; index < item_count(take->step);      \
                     index += THREADS >> take->span_log)
#define LOAD_MESSAGE(index) \
    LOAD(Message, message, messages + index); \
    LOAD(Link, link, link_of(block, message))

INLINE Share share_of(const Block &block, const Subject *take) {
    u32 span = 1u << take->span_log;
    return {threadIdx.x & (span - 1), span, block.member, block.blocks};
}

INLINE bool has_channel(const Share &share) {
    return share.lane < CHANNELS && (share.lane & (share.blocks - 1)) == share.member;
}

INLINE u8 *slot_of(const Link *link, u32 len) {
    u32 slot = link->count % RING_DEPTH;
    if (link->ours && len <= SHORT_BYTES) return (link->flags & OUTGOING ? link->theirs : link->ours)->short_slots[slot];
    if (len <= INLINE_BYTES) return head_of(link, link->count)->inline_payload;
    return link->slots + (u64)slot * link->slot_stride;
}

// Gives the form of the next message, if all of this thread's share has come and is as expected.
// Every load starts before the first is used, so that a short message takes one trip to memory.
INLINE u32 look_in_mailbox(const Call *call, const Message *message, const Link *link, u8 *staging,
                           const Share &share) {
    u64 count = link->count;
    u32 slot = count % RING_DEPTH, flag = flag_of(count), nth = share.lane % HEAD_PACKETS;
    const Mailbox *mailbox = link->ours;
    u64 first = load_system(&mailbox->heads[slot][0]), own = load_system(&mailbox->heads[slot][nth]);
    u64 arrived = load_system(&mailbox->arrived[share.lane % CHANNELS]);
    bool is_whole = message->source && try_unpack(mailbox->packets[slot], flag, staging, message->len, share);
    u32 how = (u32)first & (IS_PACKED | IS_REFERENCE);
    u32 expected = head_word(call, message, count, nth) | (nth == 0 ? how : 0);
    if (!has_flag(first, flag) || own != packet(expected, flag)) return 0;
    if (how == IS_PACKED) return is_whole ? PACKED : 0;
    if (has_channel(share) && !has_reached(arrived, count + 1)) return 0;
    return how == IS_REFERENCE ? BY_REFERENCE : IN_SLOT;
}

// A slot is free once every channel has been consumed, since the next message may be cut differently.
INLINE bool has_free_slot(const Link *link, const Share &share) {
    return has_reached(load_system(&link->ours->consumed[share.lane % CHANNELS]), awaited(link));
}

INLINE void clear_slots(const Block &block, const Subject *take, const Message *messages) {
    Share share = share_of(block, take);
    EACH_MESSAGE(index) {
        const Link *link = link_of(block, messages + index);
        if (needs_clearing(link)) clear_packets(link->theirs->packets[link->count % RING_DEPTH], share);
    }
    __syncthreads();
    EACH(index, item_count(take->step)) {
        const Link *link = link_of(block, messages + index);
        if (needs_clearing(link)) store_device(&link->state->cleared[link->count % RING_DEPTH], link->count);
    }
}

// Also says whether every message is packets, which need no fence.
INLINE bool try_take(const Block &block, const Call *call, const Subject *take, const Message *messages,
                     bool &are_packets) {
    Share share = share_of(block, take);
    bool is_ready = true, acquires = false, is_packed = true;
    EACH_MESSAGE(index) {
        LOAD_MESSAGE(index);
        u8 *staging = link->ours->staging;
        if (index < STAGED_MESSAGES && message->len <= block.blocks * STRIPE_BYTES) {
            staging = AS_FLAT((u8 *)staged[index]) - block.member * STRIPE_BYTES;
        }
        u32 form = has_reached(link->relayed, awaited(link)) ? RELAYED : 0;
        if (form == 0 && link->ours) {
            form = !(link->flags & OUTGOING)     ? look_in_mailbox(call, message, link, staging, share)
                   : !has_free_slot(link, share) ? 0
                   : call->is_packing            ? PACKED
                                                 : IN_SLOT;
        }
        is_ready &= form != 0;
        is_packed &= link->flags & OUTGOING ? form != 0 && call->is_packing : form == PACKED;
        acquires |= form & (IN_SLOT | BY_REFERENCE) && share.lane < CHANNELS;
        if (share.lane == 0) {
            link_of(block, message)->form = (u16)form;
            link_of(block, message)->payload = form == PACKED ? staging : slot_of(link, message->len);
        }
    }
    are_packets = all_agree(is_packed);
    if (!are_packets && !all_agree(is_ready)) return false;
    if (acquires) {
        fence_system();
        EACH_MESSAGE(index) {
            Link *link = link_of(block, messages + index);
            if (share.lane == 0 && link->form == BY_REFERENCE) link->payload = follow_reference(link);
        }
    }
    if (block.member == 0 && call->flags & MAY_PACK && !call->is_packing) {
        __syncthreads();
        clear_slots(block, take, messages);
    }
    return true;
}

// A peer that fails on its command executor lets its queued work run, over slots that are being read. One
// whose kernel is aborted gives its program back the buffers that it has referred to.
INLINE bool was_overwritten(const Link *link) {
    if (!(link->flags & MAY_BE_POISONED)) return false;
    if (link->form == IN_SLOT) {
        u32 lead = load_system(&link->ours->commanded) - (u32)link->count - 1;
        if ((load_system(&link->ours->has_commanded) != link->skew) | (lead >= 1u << 24)) return false;
    }
    bool is_sound = link->form == BY_REFERENCE ? load_system(&link->ours->revoked) != revocation(link)
                                               : !load_system(&link->ring->poisoned);
    if (is_sound) return false;
    store_system(&link->words->port.fault, (u64)POISONED);
    return true;
}

INLINE void send(const Block &block, const Call *call, const Message *message, const Link *link,
                 const Share &share) {
    u64 count = link->count;
    u32 slot = count % RING_DEPTH, flag = flag_of(count);
    if (block.member == 0 && share.lane < HEAD_PACKETS) {
        u32 word = link->state->heads[slot][share.lane] = head_word(call, message, count, share.lane);
        word |= share.lane == 0 && call->is_packing ? IS_PACKED : 0;
        if (link->theirs) store_system(&link->theirs->heads[slot][share.lane], packet(word, flag));
    }
    if (call->is_packing) {
        pack(link->theirs->packets[slot], flag, message->source, message->len, share);
    } else if (link->theirs && has_channel(share)) {
        store_system(&link->theirs->arrived[share.lane], count + 1);
    }
}

// Orders the folds before what a Give stores, and says whether the messages that they read were whole.
INLINE bool try_release(const Block &block, const Call *call, const Subject *take, const Message *messages) {
    Share share = share_of(block, take);
    bool releases = false, is_sound = true;
    EACH_MESSAGE(index) {
        LOAD_MESSAGE(index);
        releases |= link->flags & OUTGOING ? !call->is_packing : link->form != PACKED;
        if (message->len & IS_REFERENCE && block.member == 0 && share.lane == 0) {
            leave_reference(link, message->source, ((const u64 *)(messages + item_count(take->step)))[index]);
        }
    }
    if (releases && share.lane < CHANNELS) {
        fence_system();
        EACH_MESSAGE(index) {
            LOAD_MESSAGE(index);
            is_sound &= share.lane != 0 || link->form == PACKED || !was_overwritten(link);
        }
    }
    return all_agree(is_sound);
}

INLINE void give(const Block &block, const Call *call, const Subject *take, const Message *messages) {
    Share share = share_of(block, take);
    EACH_MESSAGE(index) {
        LOAD_MESSAGE(index);
        if (link->flags & OUTGOING) {
            send(block, call, message, link, share);
        } else if (link->theirs && has_channel(share)) {
            store_system(&link->theirs->consumed[share.lane], link->count + 1);
        }
        if (share.lane == 0 && block.member != 0) store_device(&link->state->done[block.member], link->count + 1);
    }
    __syncthreads();
    EACH(index, item_count(take->step)) {
        LOAD_MESSAGE(index);
        link_of(block, message)->forms = link->forms | link->form;
        link_of(block, message)->count = link->count + 1;
        // The watchdog must see that a long call moves.
        if (link->count % (8 * RING_DEPTH) == 0 && block.member == 0) store_system(&call->ledger->moves, link->count);
    }
}
