//! What the conformance suite cannot see from inside one job. Ranks here are threads.

mod bits;
mod choices;
mod costs;
mod crowding;
mod driver_calls;
mod errors;
mod executors;
mod failures;
mod fences;
mod graphs;
mod hardware_queues;
mod holds;
mod kernel;
mod kernel_failures;
mod leaks;
mod peer_access;
mod pinned;
mod programs;
mod queued;
mod registered;
mod rocm;
mod streams;
mod support;
mod traffic;
mod windows;
