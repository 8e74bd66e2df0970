#include <anyccl.h>
#include <stdio.h>
#include <stdlib.h>

#include "library.h"

static const anycclDataType_t TYPE[TYPES] = {anycclFloat32, anycclFloat64, anycclBfloat16,
                                             anycclInt32,   anycclInt64,   anycclUint8};
static const anycclRedOp_t OPERATOR[OPERATORS] = {anycclSum, anycclProd, anycclMax, anycclMin, anycclBitXor};

static anycclComm_t comm;
static anycclStream_t stream;
static anycclEvent_t event;
static anycclWindow_t window;
static uint64_t signals;
static int own_rank;

static inline void check(anycclResult_t result) {
    if (result != anycclSuccess) {
        fprintf(stderr, "anyccl: %s\n", anycclGetLastError(NULL));
        exit(1);
    }
}

void library_start(int *rank, int *ranks) {
    check(anycclCommInitFromEnv(&comm));
    check(anycclCommUserRank(comm, rank));
    check(anycclCommCount(comm, ranks));
    own_rank = *rank;
}

void library_stop(void) {
    if (event) check(anycclEventDestroy(event));
    if (stream) check(anycclStreamDestroy(stream));
    check(anycclCommDestroy(comm));
}

int library_has(const Call *call) { return call->kind < KINDS; }

char *library_open_window(size_t bytes) {
    void *memory;
    check(anycclWindowCreate(&window, bytes, comm));
    check(anycclWindowPeerPointer(window, own_rank, &memory));
    signals = 0;
    return memory;
}

void library_close_window(void) {
    check(anycclWindowBarrier(window, NULL));
    check(anycclWindowDestroy(window));
}

static inline anycclResult_t start(const Call *call, const char *send, char *recv, anycclStream_t on) {
    anycclDataType_t type = TYPE[call->type];
    anycclRedOp_t op = OPERATOR[call->op];
    const Parts *sent = &call->sent, *received = &call->received;
    size_t count = call->count;
    anycclComm_t part;
    switch (call->kind) {
    case ALL_REDUCE: return anycclAllReduce(send, recv, count, type, op, comm, on);
    case ALL_GATHER: return anycclAllGather(send, recv, count, type, comm, on);
    case REDUCE_SCATTER: return anycclReduceScatter(send, recv, count, type, op, comm, on);
    case ALL_TO_ALL: return anycclAlltoAll(send, recv, count, type, comm, on);
    case BROADCAST: return anycclBroadcast(send, recv, count, type, call->root, comm, on);
    case REDUCE: return anycclReduce(send, recv, count, type, op, call->root, comm, on);
    case GATHER: return anycclGather(send, recv, count, type, call->root, comm, on);
    case SCATTER: return anycclScatter(send, recv, count, type, call->root, comm, on);
    case BARRIER: return anycclBarrier(comm, on);
    case ALL_GATHER_V:
        return anycclAllGatherv(send, count, recv, received->counts, received->offsets, type, comm, on);
    case ALL_TO_ALL_V:
        return anycclAlltoAllv(send, sent->counts, sent->offsets, recv, received->counts, received->offsets,
                               type, comm, on);
    case SEND_RECV:
        check(anycclGroupStart());
        check(anycclSend(send, count, type, call->to, comm, on));
        check(anycclRecv(recv, count, type, call->from, comm, on));
        return anycclGroupEnd();
    case PING_PONG:
        if (own_rank % 2 == 0) check(anycclSend(send, count, type, call->to, comm, on));
        check(anycclRecv(recv, count, type, call->from, comm, on));
        return own_rank % 2 == 0 ? anycclSuccess : anycclSend(send, count, type, call->to, comm, on);
    case PUT_SIGNAL:
        check(anycclPutSignal(send, call->stride, call->to, window, 0, 0, on));
        return anycclWaitSignal(window, 0, ++signals, on);
    case SPLIT:
        check(anycclCommSplit(comm, 0, own_rank, &part, NULL));
        check(anycclBarrier(part, on));
        return anycclCommDestroy(part);
    default: abort();
    }
}

void library_call(const Call *call) {
    /* Not at the start, where its thread could disturb the other cells. */
    if (call->form >= STREAM && !stream) {
        check(anycclStreamCreate(&stream, comm));
        check(anycclEventCreate(&event, comm));
    }
    if (call->form == GROUP) check(anycclGroupStart());
    for (size_t nth = 0, at = 0; nth < call->length; nth++, at += call->stride)
        check(start(call, call->send + at, call->recv + at, call->form >= STREAM ? stream : NULL));
    if (call->form == GROUP) check(anycclGroupEnd());
    if (call->form == STREAM) check(anycclStreamSynchronize(stream));
    /* In C, an event is what stands for one call. */
    if (call->form == ASYNC) {
        check(anycclEventRecord(event, stream));
        check(anycclEventSynchronize(event));
    }
}
