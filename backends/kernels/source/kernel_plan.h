// What the executor kernel is launched with. `src/kernel_plan.rs` and `src/executor_launch.rs` are the
// other side.
//
// A plan is its state and then its steps. Each block works on a copy of the state, and only reads the
// steps. A place is a number of words from the start of the one or of the other.

#define NO_STEP (~0u)
#define INLINE_WORDS 496
#define SHARED_WORDS 1024

typedef struct {
    // The teams' plans, of `words` each. With none, they are in `inline_plans`.
    const u64 *plans;
    // Where blocks keep a state that does not fit in shared memory, `work_words` for each.
    u64 *work;
    // Unless it is null, a block's last act is to store 1 to its word here.
    u64 *exits;
    // It changes whenever a stream of the device may have gone on behind a failed call.
    u32 *epoch;
    u32 words, work_words, team_blocks, key;
    u64 inline_plans[INLINE_WORDS];
} Launch;

// The bits of the abort word.
enum { ABORTED = 1, HALTED = 2 };

// The state starts with this, and ends with each lane's next step.
typedef struct {
    const u32 *aborted;
    u32 state_words, lane_count;
    // A power of two. The team's other blocks do nothing.
    u32 blocks, unused;
} Header;

enum {
    // Its number, its past and its links' positions are found when it begins.
    REPLAYED = 1,
    // The call before it was not the kernel's.
    FOLLOWS_CPU = 2,
    HAS_ROOT = 4,
    // A buffer or a link is in host memory.
    TOUCHES_HOST = 8,
    HAS_HOST_LINKS = 16,
    // Each peer that it sends to also sends to it, and so shows which executor it uses.
    ANSWERED = 32,
    // All of its messages can be packets.
    MAY_PACK = 64,
    // One of its links sends references.
    HAS_REFERENCES = 128,
};

// Its links follow it.
typedef struct {
    QueueState *state;
    Ledger *ledger;
    u64 salt, number, fingerprint[3];
    u32 past, flags;
    // A replayed call has the place of the one before it in its queue, if the plan has that.
    u32 link_count, previous;
    // The kernel's own.
    u32 epoch, generation, is_packing, unused;
} Call;

enum {
    OUTGOING = 1,
    BUFFERED = 2,
    MAY_BE_POISONED = 4,
    SENDS_REFERENCES = 8,
    // The kernel's own: a Take now waits until all that was sent has been consumed.
    DRAINING = 16,
};

// How a message has come.
enum { PACKED = 1, IN_SLOT = 2, RELAYED = 4, BY_REFERENCE = 8 };

// One direction of a link. Its counts start at a random number, which is `skew` ahead of its ring's.
typedef struct {
    LinkState *state;
    // Null unless the link is direct. A receiver's `theirs` is also null if the sender has left.
    Mailbox *ours, *theirs;
    u8 *slots;
    Ring *ring;
    LinkWords *words;
    u32 slot_stride, skew;
    u16 flags;
    // Of the present message, and of all so far.
    u16 form, forms;
    // The slot that block 0 is to fill for a CPU, or else RING_DEPTH.
    u16 wanted_slot;
    // The messages that this block has sent or received.
    u64 count;
    // What the ring is known to say: that so many have arrived, or have been consumed.
    u64 relayed;
    // What block 0 has told the ring: that so many have been sent, or have been consumed.
    u64 published;
    // Where folds find the present message.
    u8 *payload;
} Link;

enum { AFTER, BEGIN, TAKE, FOLD, GIVE, END, DRAIN };

// Every step starts with this. Its items follow it.
typedef struct {
    u32 kind_and_items, next;
} Step;

typedef struct {
    u32 lane, step;
} Dependency;

// A Begin, a Drain, an End and a Take name their call. A Give names its Take.
typedef struct {
    Step step;
    // Each of a Take's messages has 2 to the power of `span_log` threads, and at least a warp.
    u32 place, span_log;
} Subject;

// In a length: the receiver reads the sender's buffer.
#define IS_REFERENCE (1u << 30)

// If any of a Take's messages is such a reference, each one's address for its receiver follows them all.
typedef struct {
    u32 link, len;
    // That of its fingerprint.
    u64 count;
    // What to pack or refer to, if it is to be sent. Null if it can be neither.
    const u8 *source;
} Message;

// Its items are its sources, the destinations that are buffers, and those that are messages. Each is an
// address, or else has its top bit set, and a link's place above an offset in that link's message.
typedef struct {
    Step step;
    u32 source_count, buffer_count, count;
    u8 type, op, finish, is_aligned;
    u64 operand;
} Fold;

// One block of a team.
typedef struct {
    u64 *state;
    const u64 *steps;
    const u32 *aborted;
    u32 *epoch;
    u32 member, blocks;
    // Whether it has waited so long that a peer may not be using the kernel.
    bool is_impatient;
} Block;

template <class Item, class Owner> INLINE Item *items_of(const Owner *owner) { return (Item *)(owner + 1); }

INLINE u32 item_count(const Step &step) { return step.kind_and_items >> 8; }

INLINE Call *call_of(const Block &block, const Subject *step) { return (Call *)(block.state + step->place); }

INLINE Link *link_of(const Block &block, const Message *message) {
    return (Link *)(block.state + message->link);
}

// A copy, whose loads all start at once. Loads behind branches would each wait for the last.
#define LOAD(Type, name, from) const Type name##_copy = *(from), *name = &name##_copy
#define LOAD_UNIFORM(Type, name, from) const Type name##_copy = UNIFORM(*(from)), *name = &name##_copy

#define EACH(index, count) \
    KEEP_ROLLED for (u32 index = threadIdx.x; index < (u32)(count); index += THREADS)
