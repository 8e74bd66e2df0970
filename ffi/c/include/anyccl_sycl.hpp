// anyccl on a SYCL queue of an Intel GPU. It needs C++17, and -lze_loader beside -lanyccl.

#ifndef ANYCCL_SYCL_HPP
#define ANYCCL_SYCL_HPP

#include <level_zero/ze_api.h>

#include <cstdint>
#include <deque>
#include <exception>
#include <memory>
#include <sycl/ext/oneapi/backend/level_zero.hpp>
#include <sycl/sycl.hpp>
#include <variant>
#include <vector>

#include "anyccl.hpp"

namespace anyccl {

/// Hands a queue's context and device to anyccl, and orders calls on the queue. Make it before the
/// communicators, on the thread that makes them. One thread at a time may use it and its queue.
class SyclQueue {
 public:
  explicit SyclQueue(sycl::queue queue) : queue_(std::move(queue)) {
    if (queue_.get_backend() != level_zero) {
      throw Error(anycclInvalidArgument, "the SYCL queue is not one of Level Zero");
    }
    const sycl::device device = queue_.get_device();
    check(anycclXpuSetDevice(sycl::get_native<level_zero>(device.get_platform()), context(),
                             sycl::get_native<level_zero>(device)));
    // anyccl keeps the handle for as long as the process lasts.
    static const auto *kept = new sycl::context(queue_.get_context());
    static_cast<void>(kept);
  }

  SyclQueue(const SyclQueue &) = delete;
  SyclQueue &operator=(const SyclQueue &) = delete;

  /// Waits for what has been submitted.
  ~SyclQueue() {
    for (Submission &submission : submissions_) {
      submission.end.wait();
      if (submission.signals) zeEventHostSynchronize(submission.signal.event.get(), UINT64_MAX);
    }
  }

  /// Runs `calls` with a stream. What they put on it comes after the queue's earlier work and before
  /// its later work. The host waits only if a host task is pending on the queue. The event says when
  /// the calls have ended.
  template <typename Calls>
  sycl::event submit(anycclComm_t comm, Calls &&calls) {
    const ze_command_list_handle_t list = open_stream(comm);
    // The runtime may use several lists for a queue, so only events order the two sides.
    Submission &made = begin(queue_.ext_oneapi_submit_barrier());
    ze_event_handle_t start = native(made.start);
    if (start) {
      // A barrier that was left in a batch would reach the engine behind the wait for it.
      queue_.ext_oneapi_prod();
      require(zeCommandListAppendBarrier(list, nullptr, 1, &start));
    } else {
      // The runtime keeps a barrier from Level Zero while a host task is ahead of it.
      made.start.wait();
    }
    std::exception_ptr failure;
    try {
      calls(*stream_);
    } catch (...) {
      // Earlier calls may be on the stream.
      failure = std::current_exception();
    }
    require(zeCommandListAppendBarrier(list, made.signal.event.get(), 0, nullptr));
    made.signals = true;
    const sycl::event signalled = sycl::make_event<level_zero>(
        {made.signal.event.get(), sycl::ext::oneapi::level_zero::ownership::keep},
        queue_.get_context());
    made.end = queue_.ext_oneapi_submit_barrier({signalled});
    if (failure) std::rethrow_exception(failure);
    return made.end;
  }

 private:
  static constexpr sycl::backend level_zero = sycl::backend::ext_oneapi_level_zero;

  static void require(ze_result_t result) {
    if (result == ZE_RESULT_SUCCESS) return;
    const std::string code = std::to_string(static_cast<unsigned>(result));
    throw Error(anycclSystemError, ("Level Zero failed with code " + code).c_str());
  }

  static bool is_complete(const sycl::event &event) {
    return event.get_info<sycl::info::event::command_execution_status>() ==
           sycl::info::event_command_status::complete;
  }

  /// Null if it has none, in which case the runtime counts no references and `get_native` crashes.
  static ze_event_handle_t native(const sycl::event &event) {
    // Nothing else tells the two apart, and the runtime's next major version drops this query.
#if __LIBSYCL_MAJOR_VERSION <= 9 && !defined(__INTEL_PREVIEW_BREAKING_CHANGES)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
    if (event.get_info<sycl::info::event::reference_count>() == 0) return nullptr;
#pragma GCC diagnostic pop
#endif
    return sycl::get_native<level_zero>(event);
  }

  struct Destroy {
    void operator()(ze_event_pool_handle_t pool) const noexcept { zeEventPoolDestroy(pool); }
    void operator()(ze_event_handle_t event) const noexcept { zeEventDestroy(event); }
  };

  /// An event that has a pool to itself.
  struct Signal {
    explicit Signal(ze_context_handle_t context) {
      const ze_event_pool_desc_t shape{ZE_STRUCTURE_TYPE_EVENT_POOL_DESC, nullptr,
                                       ZE_EVENT_POOL_FLAG_HOST_VISIBLE, 1};
      const ze_event_desc_t scopes{ZE_STRUCTURE_TYPE_EVENT_DESC, nullptr, 0,
                                   ZE_EVENT_SCOPE_FLAG_HOST, ZE_EVENT_SCOPE_FLAG_HOST};
      ze_event_pool_handle_t new_pool;
      require(zeEventPoolCreate(context, &shape, 0, nullptr, &new_pool));
      pool.reset(new_pool);
      ze_event_handle_t new_event;
      require(zeEventCreate(new_pool, &scopes, &new_event));
      event.reset(new_event);
    }

    std::unique_ptr<std::remove_pointer_t<ze_event_pool_handle_t>, Destroy> pool;
    std::unique_ptr<std::remove_pointer_t<ze_event_handle_t>, Destroy> event;
  };

  struct Submission {
    Signal signal;
    sycl::event start, end;
    /// Whether the list was told to signal. After an exception, `end` may not cover that.
    bool signals;

    bool is_over() const {
      return is_complete(end) &&
             (!signals || zeEventQueryStatus(signal.event.get()) == ZE_RESULT_SUCCESS);
    }
  };

  /// Records a submission before the list names its events, so that no exception destroys them.
  Submission &begin(const sycl::event &start) {
    for (; !submissions_.empty() && submissions_.front().is_over(); submissions_.pop_front()) {
      idle_.push_back(std::move(submissions_.front().signal));
    }
    if (idle_.empty()) idle_.emplace_back(context());
    require(zeEventHostReset(idle_.back().event.get()));
    submissions_.push_back({std::move(idle_.back()), start, start, false});
    idle_.pop_back();
    return submissions_.back();
  }

  ze_context_handle_t context() const { return sycl::get_native<level_zero>(queue_.get_context()); }

  /// The stream is the queue's own list, if it has one.
  ze_command_list_handle_t open_stream(anycclComm_t comm) {
    if (!stream_) {
      const auto native = sycl::get_native<level_zero>(queue_);
      const auto *own = std::get_if<ze_command_list_handle_t>(&native);
      stream_ = own ? std::make_unique<Stream>(*own, comm) : std::make_unique<Stream>(comm);
    }
    void *list;
    check(anycclStreamGetNative(*stream_, &list));
    return static_cast<ze_command_list_handle_t>(list);
  }

  sycl::queue queue_;
  std::unique_ptr<Stream> stream_;
  std::deque<Submission> submissions_;
  /// They are reused, since destroying a pool waits for everything on the engine.
  std::vector<Signal> idle_;
};

}  // namespace anyccl

#endif
