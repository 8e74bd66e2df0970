//! Spreading the news that a rank has died or left.
//!
//! A death fails no call by itself, since the rank may have done its part. The calls that need more
//! from it fail, and a program that asks is told.

use std::time::Duration;

use crate::Failure;
use crate::diagnosis::{Departure, ExitKind};
use crate::protocol::Request;
use crate::state::application::ApplicationComm;
use crate::state::{Action, CommState};

/// A program is not told of a death until its own calls have been over for this long.
const QUIET: Duration = Duration::from_millis(300);

/// Tells every rank, unless they have been told of many.
pub fn announce_departure(comm: &CommState, departure: Departure) {
    if hear_of_departure(comm, departure.clone()) {
        let _ = comm.actions.send(Action::Broadcast(Request::Departure(departure).into()));
    }
}

/// Says whether it is news.
pub fn hear_of_departure(comm: &CommState, departure: Departure) -> bool {
    if !comm.ranks().contains(&departure.rank) || !comm.departures.record_announced(&departure) {
        return false;
    }
    comm.shrinks.hear_of(&departure);
    comm.logs.idle_since();
    comm.status.ask_for_attention();
    comm.watchdog.alert();
    true
}

/// The death of a rank, for a program that has no call of its own to learn it from.
pub fn known_death(comm: &CommState) -> Option<Failure> {
    let dead = comm.departures.announced().into_iter().find(|it| it.kind == ExitKind::Died)?;
    let records = comm.logs.records();
    let is_quiet =
        records.iter().all(|record| record.has_ended) && comm.logs.idle_since().elapsed() >= QUIET;
    let last = comm.reporter.get().zip(records.first());
    let when = last.map(|(reporter, record)| format!("after {}", reporter.last_call(record)));
    is_quiet
        .then(|| comm.naming().localize(dead.failure(when.as_deref().unwrap_or("before call 1"))))
}
