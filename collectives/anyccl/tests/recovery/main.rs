//! Failures and shrinks among processes that really are killed or stopped.

mod job;
mod root_cause;
mod shrinking;
#[allow(dead_code)]
#[path = "../../examples/survive.rs"]
mod survive;
