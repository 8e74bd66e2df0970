/* The Rust API's sum of f32, blocking or async. The rest is in rust/. */
#include <stdbool.h>
#include <stdlib.h>

#include "library.h"

void rust_barrier(void);
void rust_sum(const void *send, void *recv, size_t count, bool is_async);

int library_has(const Call *call) {
    return call->kind == ALL_REDUCE && call->type == F32 && call->op == SUM && call->length == 1 &&
           (call->form == BLOCKING || call->form == ASYNC);
}

void library_call(const Call *call) {
    if (call->kind == BARRIER) rust_barrier();
    else rust_sum(call->send, call->recv, call->count, call->form == ASYNC);
}

char *library_open_window(size_t bytes) {
    (void)bytes;
    abort();
}

void library_close_window(void) {}
