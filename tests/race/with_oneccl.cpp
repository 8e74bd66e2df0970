// oneCCL meets through MPI, and throws on failure.
#include <mpi.h>

#include <cstdlib>
#include <oneapi/ccl.hpp>
#include <optional>
#include <vector>

#include "library.h"

namespace {

constexpr ccl::datatype TYPE[TYPES] = {ccl::datatype::float32, ccl::datatype::float64, ccl::datatype::bfloat16,
                                       ccl::datatype::int32,   ccl::datatype::int64,   ccl::datatype::uint8};
constexpr ccl::reduction OPERATOR[] = {ccl::reduction::sum, ccl::reduction::prod, ccl::reduction::max,
                                       ccl::reduction::min};

std::optional<ccl::communicator> comm;
int own_rank;

ccl::event start(const Call *call, char *send, char *recv) {
    static std::vector<size_t> sent, received;
    ccl::datatype type = TYPE[call->type];
    ccl::reduction op = OPERATOR[call->op];
    size_t count = call->count;
    switch (call->kind) {
    case ALL_REDUCE: return ccl::allreduce(send, recv, count, type, op, *comm);
    case ALL_GATHER: return ccl::allgather(send, recv, count, type, *comm);
    case REDUCE_SCATTER: return ccl::reduce_scatter(send, recv, count, type, op, *comm);
    case ALL_TO_ALL: return ccl::alltoall(send, recv, count, type, *comm);
    case BROADCAST: return ccl::broadcast(recv, count, type, call->root, *comm);
    case REDUCE: return ccl::reduce(send, recv, count, type, op, call->root, *comm);
    case BARRIER: return ccl::barrier(*comm);
    case ALL_GATHER_V:
        received.assign(call->received.counts, call->received.counts + comm->size());
        return ccl::allgatherv(send, count, recv, received, type, *comm);
    case ALL_TO_ALL_V:
        sent.assign(call->sent.counts, call->sent.counts + comm->size());
        received.assign(call->received.counts, call->received.counts + comm->size());
        return ccl::alltoallv(send, sent, recv, received, type, *comm);
    case PING_PONG:
        if (own_rank % 2 == 0) {
            ccl::send(send, count, type, call->to, *comm).wait();
            return ccl::recv(recv, count, type, call->from, *comm);
        }
        ccl::recv(recv, count, type, call->from, *comm).wait();
        return ccl::send(send, count, type, call->to, *comm);
    default: std::abort();
    }
}

}  // namespace

void library_start(int *rank, int *ranks) {
    ccl::init();
    int threading;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &threading);
    MPI_Comm_rank(MPI_COMM_WORLD, rank);
    MPI_Comm_size(MPI_COMM_WORLD, ranks);
    own_rank = *rank;
    ccl::kvs::address_type address;
    ccl::shared_ptr_class<ccl::kvs> store;
    if (*rank == 0) address = (store = ccl::create_main_kvs())->get_address();
    MPI_Bcast(address.data(), static_cast<int>(address.size()), MPI_BYTE, 0, MPI_COMM_WORLD);
    if (*rank != 0) store = ccl::create_kvs(address);
    comm = ccl::create_communicator(*ranks, *rank, store);
}

void library_stop() {
    comm.reset();
    MPI_Finalize();
}

int library_has(const Call *call) {
    Kind kind = call->kind;
    return call->op != XOR && kind != GATHER && kind != SCATTER && (kind < SEND_RECV || kind == PING_PONG);
}

char *library_open_window(size_t) { std::abort(); }

void library_close_window() {}

void library_call(const Call *call) {
    static std::vector<ccl::event> events;
    for (size_t nth = 0, at = 0; nth < call->length; nth++, at += call->stride) {
        events.push_back(start(call, call->send + at, call->recv + at));
        if (call->form == BLOCKING) events.back().wait();
    }
    if (call->form != BLOCKING)
        for (ccl::event &event : events) event.wait();
    events.clear();
}
