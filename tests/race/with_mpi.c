/* MPI's default error handler aborts. */
#include <mpi.h>
#include <stdlib.h>

#include "library.h"

/* A window starts with its counter of signals. */
enum { MOST_RANKS = 1024, MOST_REQUESTS = 64, COUNTER_BYTES = 128, SPINS = 1024 };

static MPI_Datatype types[TYPES];
static MPI_Op operators[OPERATORS];
static MPI_Win window;
static volatile long *counter;
static long signals;
static int own_rank, all_ranks;

void library_start(int *rank, int *ranks) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, rank);
    MPI_Comm_size(MPI_COMM_WORLD, ranks);
    own_rank = *rank, all_ranks = *ranks;
    types[F32] = MPI_FLOAT, types[F64] = MPI_DOUBLE;
    types[I32] = MPI_INT32_T, types[I64] = MPI_INT64_T, types[U8] = MPI_UINT8_T;
    operators[SUM] = MPI_SUM, operators[PROD] = MPI_PROD, operators[XOR] = MPI_BXOR;
    operators[MAX] = MPI_MAX, operators[MIN] = MPI_MIN;
}

void library_stop(void) { MPI_Finalize(); }

int library_has(const Call *call) {
    return call->type != BF16 && call->length <= MOST_REQUESTS && all_ranks <= MOST_RANKS;
}

char *library_open_window(size_t bytes) {
    char *memory;
    MPI_Win_allocate((MPI_Aint)(COUNTER_BYTES + bytes), 1, MPI_INFO_NULL, MPI_COMM_WORLD, &memory, &window);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
    counter = (volatile long *)memory;
    *counter = signals = 0;
    MPI_Win_sync(window);
    return memory + COUNTER_BYTES;
}

void library_close_window(void) {
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
}

static void put_signal(const Call *call) {
    int bytes = (int)call->stride, found;
    signals++;
    MPI_Put(call->send, bytes, MPI_BYTE, call->to, COUNTER_BYTES, bytes, MPI_BYTE, window);
    MPI_Win_flush(call->to, window);
    MPI_Put(&signals, 1, MPI_LONG, call->to, 0, 1, MPI_LONG, window);
    MPI_Win_flush(call->to, window);
    /* A put may need its target to make progress. */
    for (int spin = 1; *counter < signals; spin++)
        if (spin % SPINS == 0) MPI_Iprobe(MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
    MPI_Win_sync(window);
}

static inline const int *narrow(const size_t *wide, int slot) {
    static int arrays[4][MOST_RANKS];
    for (int peer = 0; peer < all_ranks; peer++) arrays[slot][peer] = (int)wide[peer];
    return arrays[slot];
}

#define EITHER(blocking, started, ...) (request ? started(__VA_ARGS__, request) : blocking(__VA_ARGS__))

static inline int start(const Call *call, const void *send, void *recv, MPI_Request *request) {
    MPI_Datatype type = types[call->type];
    MPI_Op op = operators[call->op];
    MPI_Comm all = MPI_COMM_WORLD, part;
    const Parts *sent = &call->sent, *received = &call->received;
    int count = (int)call->count, root = call->root;
    if (call->in_place) send = MPI_IN_PLACE;
    switch (call->kind) {
    case ALL_REDUCE: return EITHER(MPI_Allreduce, MPI_Iallreduce, send, recv, count, type, op, all);
    case ALL_GATHER: return EITHER(MPI_Allgather, MPI_Iallgather, send, count, type, recv, count, type, all);
    case REDUCE_SCATTER:
        return EITHER(MPI_Reduce_scatter_block, MPI_Ireduce_scatter_block, send, recv, count, type, op, all);
    case ALL_TO_ALL: return EITHER(MPI_Alltoall, MPI_Ialltoall, send, count, type, recv, count, type, all);
    case BROADCAST: return EITHER(MPI_Bcast, MPI_Ibcast, recv, count, type, root, all);
    case REDUCE: return EITHER(MPI_Reduce, MPI_Ireduce, send, recv, count, type, op, root, all);
    case GATHER: return EITHER(MPI_Gather, MPI_Igather, send, count, type, recv, count, type, root, all);
    case SCATTER: return EITHER(MPI_Scatter, MPI_Iscatter, send, count, type, recv, count, type, root, all);
    case BARRIER: return EITHER(MPI_Barrier, MPI_Ibarrier, all);
    case ALL_GATHER_V:
        return EITHER(MPI_Allgatherv, MPI_Iallgatherv, send, count, type, recv, narrow(received->counts, 0),
                      narrow(received->offsets, 1), type, all);
    case ALL_TO_ALL_V:
        return EITHER(MPI_Alltoallv, MPI_Ialltoallv, send, narrow(sent->counts, 0), narrow(sent->offsets, 1),
                      type, recv, narrow(received->counts, 2), narrow(received->offsets, 3), type, all);
    case SEND_RECV:
        return MPI_Sendrecv(send, count, type, call->to, 0, recv, count, type, call->from, 0, all,
                            MPI_STATUS_IGNORE);
    case PING_PONG:
        if (own_rank % 2 == 0) MPI_Send(send, count, type, call->to, 0, all);
        MPI_Recv(recv, count, type, call->from, 0, all, MPI_STATUS_IGNORE);
        return own_rank % 2 == 0 ? MPI_SUCCESS : MPI_Send(send, count, type, call->to, 0, all);
    case PUT_SIGNAL: put_signal(call); return MPI_SUCCESS;
    case SPLIT:
        MPI_Comm_split(all, 0, own_rank, &part);
        MPI_Barrier(part);
        return MPI_Comm_free(&part);
    default: abort();
    }
}

void library_call(const Call *call) {
    static MPI_Request requests[MOST_REQUESTS];
    for (size_t nth = 0, at = 0; nth < call->length; nth++, at += call->stride)
        start(call, call->send + at, call->recv + at, call->form == BLOCKING ? NULL : &requests[nth]);
    for (size_t nth = 0; call->form != BLOCKING && nth < call->length; nth++)
        MPI_Wait(&requests[nth], MPI_STATUS_IGNORE);
}
