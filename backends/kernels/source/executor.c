// The executor kernel, in CUDA C and HIP: one launch runs whole Programs, and speaks the link protocol itself.
//
// The grid is teams of blocks, each with a plan. Every block of a team runs the whole plan by itself, on
// its own channels. It takes the lanes in turn, and tries each one's next step, which never waits.

#define FOLDS_SHARED_MEMORY
#include "shim.h"

#include "chunk.h"
#include "ordering.h"
#include "shared_words.h"
#include "kernel_plan.h"
#include "packets.h"
#include "references.h"
#include "rings.h"
#include "exchange.h"
#include "calls.h"

// How many cycles a block waits before it looks at host memory: about 10 microseconds.
#define PATIENCE 16384
// How many rounds then go by between two looks at the abort word. The other blocks hear from block 0,
// but that may never get to run.
#define ABORT_CHECK_ROUNDS 16
#define FOLLOWER_ABORT_CHECK_ROUNDS 4096

typedef struct {
    Buffer sources[2], destinations[1];
    const u64 *operands, *state;
    u32 source_count, destination_count, op, finish;
    u64 operand;
} FoldArgs;

INLINE Buffer resolve(const u64 *state, u64 operand) {
    operand = UNIFORM(operand);
    if ((i64)operand >= 0) return (Buffer)operand;
    return UNIFORM(((const Link *)(state + (operand << 1 >> 33)))->payload) + (u32)operand;
}

INLINE Buffer later_source(const FoldArgs *args, u32 index) { return resolve(args->state, args->operands[index]); }

INLINE Buffer later_destination(const FoldArgs *args, u32 index) {
    return later_source(args, args->source_count + index);
}

#define AFTER_EACH_FOLD
#define FOLD_IN_STRIPES
#include "types.h"

// A Give packs its messages from a buffer, so a fold then leaves them out.
INLINE void run_fold(const Block &block, const Fold *step, bool is_packing) {
    LOAD_UNIFORM(Fold, fold, step);
    const u64 *operands = items_of<u64>(step);
    u32 sources = fold->source_count, count = fold->count, type = fold->type;
    u32 destinations = is_packing ? fold->buffer_count : item_count(fold->step) - sources;
    if (destinations == 0) return;
    FoldArgs args = {{resolve(block.state, operands[0]), resolve(block.state, operands[1])},
                     {resolve(block.state, operands[sources])},
                     operands, block.state, sources, destinations, fold->op, fold->finish, fold->operand};
    bool is_aligned = fold->is_aligned;
#define FOLD_AS(code, name) \
    if (type == code) return fold_stripes_##name(&args, count, is_aligned, block.member, block.blocks);
    FOLD_AS(5, u64) FOLD_AS(9, bf16) FOLD_AS(7, f32) FOLD_AS(6, f16) FOLD_AS(0, i8) FOLD_AS(1, u8)
    FOLD_AS(2, i32) FOLD_AS(3, u32) FOLD_AS(4, i64) FOLD_AS(8, f64) FOLD_AS(10, f8e4m3)
    FOLD_AS(11, f8e5m2) FOLD_AS(12, i16) FOLD_AS(13, u16)
}

INLINE bool try_after(const u64 *lanes, const Step *step) {
    bool has_run = true;
    EACH(index, item_count(*step)) {
        const Dependency *earlier = items_of<Dependency>(step) + index;
        has_run &= lanes[earlier->lane] > earlier->step;
    }
    return all_agree(has_run);
}

// Runs a lane as far as it can go, and gives the place at which it has stopped.
INLINE u32 run_lane(const Block &block, const u64 *lanes, u32 place, bool &has_moved) {
    // What the lane's last Take found. Only a Give that is poisoned keeps a lane from the next Take.
    bool is_packing = false, are_packets = false;
    while (place != NO_STEP) {
        const Subject *at = (const Subject *)(block.steps + place);
        LOAD_UNIFORM(Subject, step, at);
        u32 kind = step->step.kind_and_items & 0xff;
        bool has_run = true;
        if (kind == FOLD) {
            run_fold(block, (const Fold *)at, is_packing);
        } else if (kind == AFTER) {
            has_run = try_after(lanes, &at->step);
        } else if (kind == BEGIN) {
            has_run = try_begin(block, call_of(block, step));
        } else if (kind == DRAIN) {
            start_draining(call_of(block, step));
        } else {
            at = kind == GIVE ? (const Subject *)(block.steps + step->place) : at;
            LOAD_UNIFORM(Subject, subject, at);
            Call *own = call_of(block, subject);
            if (kind == END && UNIFORM(own->flags) & HAS_ROOT) {
                if (threadIdx.x == 0) own->past = digest(own->fingerprint);
                __syncthreads();
            }
            LOAD(Call, call, own);
            bool uses_rings = UNIFORM(call->flags) & HAS_HOST_LINKS;
            if (kind == TAKE) {
                has_run = try_take(block, call, subject, items_of<Message>(at), are_packets);
                is_packing = UNIFORM(call->is_packing);
                uses_rings = !has_run && (uses_rings || block.is_impatient);
            } else if (kind == GIVE) {
                has_run = are_packets || try_release(block, call, subject, items_of<Message>(at));
                if (has_run) give(block, call, subject, items_of<Message>(at));
                if (uses_rings) __syncthreads();
            } else {
                uses_rings = block.member == 0 && !is_among_kernels(call, items_of<Link>(own));
            }
            bool is_published = !uses_rings || block.member != 0 ||
                                publish(block, own, block.is_impatient || kind == END);
            if (kind == TAKE && uses_rings && relay(block, at)) continue;
            if (kind == END && block.member == 0) has_run = is_published && try_end(block, call, items_of<Link>(own));
            if (kind == END && block.member != 0) join(block, call);
        }
        if (!has_run) break;
        __syncthreads();
        has_moved = true;
        place = step->step.next;
    }
    return place;
}

// How long a block has been idle. Only its first thread's values count.
typedef struct {
    u32 rounds, since, epoch;
} Idleness;

// Ends an idle round, and says whether to go on.
INLINE bool pause(Block &block, Idleness &idle) {
    if (idle.rounds++ == 0) idle.since = read_clock();
    sleep_briefly();
    if (!block.is_impatient) {
        block.is_impatient = !all_agree(threadIdx.x != 0 || ((read_clock() - idle.since) & CLOCK_MASK) < PATIENCE);
        return true;
    }
    if (idle.rounds % ABORT_CHECK_ROUNDS != 0) return true;
    bool goes_on = true;
    if (threadIdx.x == 0) {
        u32 epoch = load_system(block.epoch);
        if (block.member == 0 || epoch != idle.epoch || idle.rounds % FOLLOWER_ABORT_CHECK_ROUNDS == 0) {
            goes_on = !(load_system(block.aborted) & ABORTED);
        }
        idle.epoch = epoch;
    }
    return all_agree(goes_on);
}

// Says whether it has run the whole plan, and not been aborted.
INLINE bool run_plan(Block &block) {
    const Header *header = (const Header *)block.state;
    u32 lane_count = UNIFORM(header->lane_count);
    u64 *lanes = block.state + UNIFORM(header->state_words) - lane_count;
    Idleness idle = {};
    for (;;) {
        bool has_moved = false, is_finished = true;
        KEEP_ROLLED for (u32 lane = 0; lane < lane_count; lane++) {
            u32 start = UNIFORM((u32)lanes[lane]), place = run_lane(block, lanes, start, has_moved);
            is_finished &= place == NO_STEP;
            if (place == start) continue;
            if (threadIdx.x == 0) lanes[lane] = place;
            __syncthreads();
        }
        if (is_finished) return true;
        if (has_moved) {
            idle.rounds = 0;
            block.is_impatient = false;
        } else if (!pause(block, idle)) {
            return false;
        }
    }
}

// With two blocks on a multiprocessor, registers would spill.
extern "C" __global__ void __launch_bounds__(THREADS, 1) run_kernel_plans(IN_PLACE Launch launch) {
    __shared__ u64 shared[SHARED_WORDS];
    u32 team = blockIdx.x / launch.team_blocks, member = blockIdx.x - team * launch.team_blocks;
    bool is_inline = !launch.plans;
    const u64 *plan = (is_inline ? ADDRESS_IN_PARAMETER(launch, inline_plans) : launch.plans) + team * launch.words;
    u64 *state = launch.work ? launch.work + (u64)blockIdx.x * launch.work_words : shared;
    EACH(word, is_inline ? launch.words : ((const Header *)plan)->state_words) state[word] = plan[word];
    __syncthreads();

    const Header *header = (const Header *)state;
    const u64 *steps = (is_inline ? state : plan) + UNIFORM(header->state_words);
    Block block = {state, steps, header->aborted, launch.epoch, member, UNIFORM(header->blocks), false};
    bool has_ended = member >= block.blocks || run_plan(block);
    if (threadIdx.x != 0) return;
    if (!has_ended && member == 0) revoke_references(state);
    if (!has_ended) store_system(launch.epoch, load_system(launch.epoch) + launch.key);
    // The CPU may now hand the buffers back, and `work` to another launch.
    if (!has_ended || launch.work) fence_for_cpu();
    if (launch.exits) store_system(&launch.exits[blockIdx.x], 1ull);
}
