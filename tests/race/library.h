/* What the timing loop needs of a library. Any failure ends the process. */
#ifndef LIBRARY_H
#define LIBRARY_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, BROADCAST, REDUCE, GATHER, SCATTER, BARRIER,
    ALL_GATHER_V, ALL_TO_ALL_V,
    /* One call, or one group, that sends to `to` and receives from `from`. */
    SEND_RECV,
    /* A blocking send and a blocking receive: in that order on an even rank, and not on an odd one. */
    PING_PONG,
    /* A put into the window of `to` and a signal, and then a wait for the signal of `from`. */
    PUT_SIGNAL,
    /* A split that keeps every rank, a barrier on the result, and its destruction. */
    SPLIT,
    KINDS
} Kind;

/* How calls are started and waited for. A library with one way not to block uses it for the last three. */
typedef enum { BLOCKING, GROUP, STREAM, ASYNC, FORMS } Form;
typedef enum { F32, F64, BF16, I32, I64, U8, TYPES } Type;
typedef enum { SUM, PROD, MAX, MIN, XOR, OPERATORS } Operator;

/* In elements, by rank. */
typedef struct {
    size_t *counts, *offsets;
} Parts;

typedef struct {
    Kind kind;
    Form form;
    Type type;
    Operator op;
    /* Then `send` is this rank's part of `recv`. A broadcast is always in place. */
    int in_place;
    int root, to, from;
    /* One rank's part, as in MPI. */
    size_t count;
    Parts sent, received;
    char *send, *recv;
    /* The call is made this many times, each `stride` bytes further on, and then all are waited for. */
    size_t length, stride;
} Call;

void library_start(int *rank, int *ranks);
void library_stop(void);
int library_has(const Call *call);
void library_call(const Call *call);
/* There is one window at a time. This gives the rank's own memory in it. */
char *library_open_window(size_t bytes);
void library_close_window(void);

#ifdef __cplusplus
}
#endif

#endif
