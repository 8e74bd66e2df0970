// What a framework's extension would do with the `sycl::queue *` that dpctl or PyTorch gives to Python.

#include <anyccl_sycl.hpp>
#include <chrono>
#include <cstring>
#include <thread>

struct Rank {
  explicit Rank(const sycl::queue &application) : queue(application) {}

  anyccl::SyclQueue queue;
  anyccl::Communicator comm = anyccl::Communicator::from_env();
};

// An exception ends the process, with its message.
extern "C" {

// The linker sends the header's calls here, and not those of the library or the runtime.
int events_created = 0;
decltype(zeEventCreate) __real_zeEventCreate;
ze_result_t __wrap_zeEventCreate(ze_event_pool_handle_t pool, const ze_event_desc_t *description,
                                 ze_event_handle_t *event) {
  events_created++;
  return __real_zeEventCreate(pool, description, event);
}

Rank *join(const sycl::queue *queue) noexcept { return new Rank(*queue); }

int device(const Rank *rank) noexcept { return rank->comm.device(); }

void all_reduce(Rank *rank, const std::int32_t *in, std::int32_t *out, std::size_t count) noexcept {
  rank->queue.submit(rank->comm, [&](anycclStream_t stream) {
    rank->comm.all_reduce(in, out, count, anycclSum, stream);
  });
}

void copy_in_a_slow_host_task(sycl::queue *queue, void *to, const void *from,
                              std::size_t bytes) noexcept {
  queue->submit([&](sycl::handler &handler) {
    handler.host_task([=] {
      std::this_thread::sleep_for(std::chrono::milliseconds(300));
      std::memcpy(to, from, bytes);
    });
  });
}

void leave(Rank *rank) noexcept { delete rank; }
}
