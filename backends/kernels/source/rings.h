// A link's ring in host memory, which is all that a CPU can see. Only block 0 uses it, since loads
// from one line of host memory take turns, at over a microsecond each.
//
// On a direct link, two kernels use their mailboxes instead. But the peer may run any call on its command
// executor. So a block that has waited long looks at the ring too, and brings it up to date.

INLINE u32 on_ring(const Link *link, u64 count) { return (u32)count - link->skew; }

INLINE Head *head_of(const Link *link, u64 count) {
    u32 stride = link->ours ? (u32)sizeof(Head) : link->slot_stride;
    return (Head *)((u8 *)(link->ring + 1) + (u32)count % RING_DEPTH * stride);
}

// The count that the link must reach for its next message to have a slot, or to have arrived.
INLINE u64 awaited(const Link *link) {
    return link->count + 1 - (link->flags & DRAINING ? 1 : link->flags & OUTGOING ? RING_DEPTH : 0);
}

INLINE u64 wait_word(const Call *call, u32 count) { return call->number << 32 | count; }

// Tells the CPU if a head is not the one that was expected, and then says no.
INLINE bool is_expected(const Call *call, const Message *message, Link *link, const u64 (&theirs)[4]) {
    u64 ours[4] = {message->len, message->count, call->fingerprint[1], call->fingerprint[2]};
    bool are_equal = true;
    UNROLL for (u32 word = 0; word < 4; word++) are_equal &= ours[word] == theirs[word];
    if (are_equal) return true;
    WaitReport *report = &link->words->port;
    UNROLL for (u32 word = 0; word < 4; word++) {
        store_system(&report->ours[word], ours[word]);
        store_system(&report->theirs[word], theirs[word]);
    }
    release_to_cpu(&report->fault, MISMATCH);
    return false;
}

// Says whether the mailbox has the next message's head, which it checks.
INLINE bool has_head(const Call *call, const Message *message, Link *link) {
    const u64 *head = link->ours->heads[link->count % RING_DEPTH];
    u64 words[HEAD_PACKETS];
    bool is_whole = true;
    UNROLL for (u32 nth = 0; nth < HEAD_PACKETS; nth++) {
        words[nth] = load_system(head + nth);
        is_whole &= has_flag(words[nth], flag_of(link->count));
    }
    if (!is_whole || (u32)words[7] != (u32)(link->count >> 32)) return false;
    u64 theirs[4] = {(u32)words[0] & ~(IS_PACKED | IS_REFERENCE), words[2] << 32 | (u32)words[1],
                     words[4] << 32 | (u32)words[3], words[6] << 32 | (u32)words[5]};
    is_expected(call, message, link, theirs);
    return true;
}

// Gives how far the ring has come, if that is far enough for the next message. Otherwise it gives 0.
INLINE u64 read_ring(const Call *call, const Message *message, Link *link) {
    bool is_outgoing = link->flags & OUTGOING;
    if (!is_outgoing && link->ours && has_head(call, message, link)) return 0;
    const Head *head = head_of(link, link->count);
    u64 word = is_outgoing ? load_system(&link->ring->consumed) : load_system(&head->stamp_and_len);
    u32 wanted = on_ring(link, awaited(link)), lead = (u32)word - wanted, len = (u32)(word >> 32);
    if (lead > (is_outgoing ? RING_DEPTH : 0) || len == BYPASSED) {
        store_system(&link->words->port.wanted, wait_word(call, wanted));
        return 0;
    }
    fence_system();
    if (!is_outgoing) {
        u64 theirs[4] = {0};
        load_system_neighbours(&head->stamp_and_len, theirs[0], theirs[1]);
        load_system_neighbours(&head->fingerprint[1], theirs[2], theirs[3]);
        theirs[0] >>= 32;
        if (!is_expected(call, message, link, theirs)) return 0;
    }
    store_device(&link->state->relayed, awaited(link) + lead);
    return awaited(link) + lead;
}

// Takes in what the rings of a Take's links say, and says whether any had news.
INLINE bool relay(const Block &block, const Subject *take) {
    bool has_news = false;
    EACH(index, item_count(take->step)) {
        const Message *message = items_of<Message>(take) + index;
        Link *link = link_of(block, message);
        if (has_reached(link->relayed, awaited(link)) || (link->ours && !block.is_impatient)) continue;
        u64 known = load_device(&link->state->relayed);
        if (has_reached(known, awaited(link))) {
            fence_device();
        } else {
            known = block.member == 0 ? read_ring(call_of(block, take), message, link) : 0;
        }
        if (known != 0) link->relayed = known;
        has_news |= known != 0;
    }
    return !all_agree(!has_news);
}

// Any earlier message has been consumed through the mailbox.
INLINE u64 first_unpublished(const Link *link) {
    return link->count - link->published > RING_DEPTH ? link->count - RING_DEPTH : link->published;
}

// Unpacks what was sent into the peer's slots, where a command executor looks for it.
INLINE bool try_unpack_for_peers(const Call *call) {
    bool is_whole = true;
    KEEP_ROLLED for (u32 index = 0; index < call->link_count; index++) {
        const Link *link = items_of<Link>(call) + index;
        KEEP_ROLLED for (u64 count = link->published; link->flags & OUTGOING && count != link->count; count++) {
            // The peer has read what the slot held, but a sender of packets has yet to acquire that.
            u32 slot = count % RING_DEPTH, len = link->state->heads[slot][0];
            load_system(&link->ours->consumed[threadIdx.x % CHANNELS]);
            fence_system();
            __syncthreads();
            is_whole &= try_unpack(link->theirs->packets[slot], flag_of(count),
                                   link->theirs->short_slots[slot], len, {threadIdx.x, THREADS, 0, 1});
        }
    }
    return all_agree(is_whole);
}

// How many messages every block has sent or received. It is at least `least`.
INLINE u64 count_of_all(const Block &block, const Link *link, u64 least) {
    u64 all = link->count;
    _Pragma("unroll 4") for (u32 member = 1; member < block.blocks; member++) {
        u64 done = load_device(&link->state->done[member]);
        all = has_reached(done, all) ? all : has_reached(done, least) ? done : least;
    }
    return all;
}

// The slot of the message that a CPU waits for, if every block has sent that by reference.
INLINE u32 find_wanted_slot(const Block &block, const Link *link) {
    if (!(link->flags & SENDS_REFERENCES)) return RING_DEPTH;
    u64 wanted = load_system(&link->ring->wanted), first = first_unpublished(link);
    u32 lead = (u32)wanted - on_ring(link, first + 1), slot = (first + lead) % RING_DEPTH;
    if (wanted == 0 || lead >= count_of_all(block, link, first) - first) return RING_DEPTH;
    if (!(link->state->heads[slot][0] & IS_REFERENCE)) return RING_DEPTH;
    fence_device();
    return slot;
}

// A command executor has its addresses before a message comes, and so cannot follow a reference.
INLINE void copy_for_peers(const Block &block, const Call *call) {
    Link *links = items_of<Link>(call);
    bool are_none = true;
    EACH(index, call->link_count) {
        links[index].wanted_slot = (u16)find_wanted_slot(block, links + index);
        are_none &= links[index].wanted_slot == RING_DEPTH;
    }
    if (all_agree(are_none)) return;
    KEEP_ROLLED for (u32 index = 0; index < call->link_count; index++) {
        LOAD(Link, link, links + index);
        u32 slot = link->wanted_slot;
        if (slot == RING_DEPTH) continue;
        u32 len = link->state->heads[slot][0] & ~IS_REFERENCE;
        copy_vectors(link->slots + (u64)slot * link->slot_stride, link->state->sources[slot], len);
        __syncthreads();
        if (threadIdx.x == 0) link->state->heads[slot][0] = len;
    }
    __syncthreads();
}

// The first message from `count` on that is a reference, or else `end`.
INLINE u64 first_reference(const Link *link, u64 count, u64 end) {
    KEEP_ROLLED while (count != end && !(link->state->heads[count % RING_DEPTH][0] & IS_REFERENCE)) count++;
    return count;
}

// Tells the rings what the team has sent and consumed, and says whether they now know all that block 0
// has. Unless it is `thorough`, it leaves out direct links.
INLINE bool publish(const Block &block, const Call *call, bool thorough) {
    if (call->is_packing && !try_unpack_for_peers(call)) return false;
    if (thorough && call->flags & HAS_REFERENCES) copy_for_peers(block, call);
    bool is_current = true;
    EACH(index, call->link_count) {
        Link *link = items_of<Link>(call) + index;
        if (link->published == link->count || (link->ours && !thorough)) continue;
        bool is_outgoing = link->flags & OUTGOING;
        u64 first = first_unpublished(link);
        u64 end = is_outgoing && call->is_packing ? link->count : count_of_all(block, link, first);
        if (link->flags & SENDS_REFERENCES) end = first_reference(link, first, end);
        // What has been drained needs no telling.
        is_current &= end == link->count || link->flags & DRAINING;
        if (end == first) continue;
        KEEP_ROLLED for (u64 count = first; is_outgoing && count != end; count++) {
            const u32 *words = link->state->heads[count % RING_DEPTH];
            UNROLL for (u32 word = 0; word < 3; word++) {
                u64 value = (u64)words[2 * word + 2] << 32 | words[2 * word + 1];
                store_system(&head_of(link, count)->fingerprint[word], value);
            }
        }
        fence_system();
        KEEP_ROLLED for (u64 count = first; is_outgoing && count != end; count++) {
            u64 len = link->state->heads[count % RING_DEPTH][0];
            store_system(&head_of(link, count)->stamp_and_len, len << 32 | on_ring(link, count + 1));
        }
        if (!is_outgoing) store_system(&link->ring->consumed, on_ring(link, end));
        link->published = end;
        // The proxy then wakes a peer that sleeps, and so must find the stores above.
        release_to_cpu(&call->ledger->moves, end);
    }
    return all_agree(is_current);
}

// Keeps a ring's counters in step with messages that need not be published there.
INLINE void bypass(const Link *link) {
    if (link->published == link->count) return;
    if (!(link->flags & OUTGOING)) return store_system(&link->ring->consumed, on_ring(link, link->count));
    KEEP_ROLLED for (u64 count = first_unpublished(link); count != link->count; count++) {
        store_system(&head_of(link, count)->stamp_and_len, (u64)BYPASSED << 32 | on_ring(link, count + 1));
    }
}

// Says whether the CPU has passed on all that was published on a link.
INLINE bool is_flushed(const Call *call, const Link *link) {
    u32 count = on_ring(link, link->count);
    if (!(link->flags & BUFFERED) || load_system(&link->words->flushed) == count) return true;
    // The CPU must find the messages that it is asked to flush.
    release_to_cpu(&link->words->flush.wanted, wait_word(call, count));
    return false;
}
