//! The host of a meeting: it collects every rank's card, and hands all of them to each.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::control::address::Listener;
use crate::control::door::Door;
use crate::control::handshake::Key;
use crate::control::random;
use crate::control::socket::{Socket, encode};
use crate::{Card, Failure, FailureKind};

/// An error names this many absent ranks, and counts the rest.
const MOST_NAMED: usize = 8;

#[derive(Serialize, Deserialize)]
pub struct Join {
    pub rank: u32,
    pub size: u32,
    pub timeout: Duration,
    pub card: Card,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// Ranks are still arriving, so the timeout starts over.
    Waiting,
    Met {
        cards: Vec<Card>,
        salt: [u8; 16],
    },
    Failed(Failure),
}

type Guests = BTreeMap<u32, (Join, Socket)>;

/// Runs a meeting. `close` is called, and the listener closed, before any rank is let go, since
/// that rank may at once look for the next meeting in the same place. `patience` is how long to
/// wait for the first rank.
pub async fn run(
    listener: Listener,
    key: Key,
    patience: Duration,
    close: impl FnOnce(),
) -> Result<(), Failure> {
    let system = |error| FailureKind::System.because(format!("the rendezvous failed: {error}"));
    let salt = random().map_err(system)?;
    let door = Door::new(listener, key).map_err(system)?;
    let (mut guests, mut turned_away) = (Guests::new(), None);
    let gathered = gather(door, patience, &mut guests, &mut turned_away).await;
    close();

    let mut guests: Vec<_> = guests.into_values().chain(turned_away).collect();
    let reply = match gathered {
        Ok(()) => {
            Reply::Met { cards: guests.iter().map(|(join, _)| join.card.clone()).collect(), salt }
        }
        Err(failure) => Reply::Failed(failure),
    };
    let reply = encode(&reply).map_err(system)?;
    // A rank of this process may end it as soon as it has its reply.
    guests.sort_by_key(|(join, _)| (join.card.process == std::process::id(), join.rank == 0));
    for (join, socket) in guests {
        // The others find out about a rank that has gone when they first need it.
        let _ = timeout(join.timeout, socket.write(&reply, None)).await;
    }
    Ok(())
}

async fn gather(
    mut door: Door,
    mut patience: Duration,
    guests: &mut Guests,
    turned_away: &mut Option<(Join, Socket)>,
) -> Result<(), Failure> {
    let mut introductions = JoinSet::new();
    let mut size = 0;
    let (mut last_arrival, mut last_word) = (Instant::now(), Instant::now());
    while guests.is_empty() || guests.len() < size as usize {
        tokio::select! {
            admitted = door.admit() => {
                introductions.spawn(introduce(admitted.map_err(|error| {
                    FailureKind::System.because(format!("the rendezvous cannot accept a rank: {error}"))
                })?));
            }
            Some(introduced) = introductions.join_next() => {
                let Ok(Some((join, socket))) = introduced else { continue };
                // Before anything is final, forget the ranks that have left. They may come back.
                if guests.len() + 1 == size as usize || objection(&join, guests).is_some() {
                    guests.retain(|_, (_, socket)| !socket.is_closed());
                }
                if let Some(problem) = objection(&join, guests) {
                    *turned_away = Some((join, socket));
                    return Err(FailureKind::Mismatch.because(problem));
                }
                // The first rank sets the size, and the most impatient one the timeout.
                patience = if guests.is_empty() { join.timeout } else { patience.min(join.timeout) };
                (size, last_arrival) = (join.size, Instant::now());
                guests.insert(join.rank, (join, socket));
            }
            () = sleep((patience / 2).saturating_sub(last_word.elapsed())) => {
                guests.values().for_each(|(_, socket)| drop(socket.send_now(&Reply::Waiting)));
                last_word = Instant::now();
            }
            () = sleep(patience.saturating_sub(last_arrival.elapsed())) => {
                guests.retain(|_, (_, socket)| !socket.is_closed());
                return Err(absence(guests, size, patience));
            }
        }
    }
    Ok(())
}

/// A connection that is not a rank's is dropped, and changes nothing.
async fn introduce(mut socket: Socket) -> Option<(Join, Socket)> {
    let join: Join = socket.receive(Card::MAX_BYTES).await.ok()?;
    (join.rank < join.size).then_some((join, socket))
}

fn objection(join: &Join, guests: &Guests) -> Option<String> {
    let (first, _) = guests.values().next()?;
    if join.size != first.size {
        return Some(format!(
            "the number of ranks is {} on rank {}, but {} on rank {}",
            join.size, join.rank, first.size, first.rank
        ));
    }
    guests.contains_key(&join.rank).then(|| format!("rank {} joined twice", join.rank))
}

fn absence(guests: &Guests, size: u32, patience: Duration) -> Failure {
    let absent = (0..size).filter(|rank| !guests.contains_key(rank));
    let mut names: Vec<_> = absent.take(MOST_NAMED).map(|rank| format!("rank {rank}")).collect();
    let unnamed = size as usize - guests.len() - names.len();
    if unnamed > 0 {
        names.push(format!("{unnamed} more"));
    }
    FailureKind::Timeout
        .because(format!("{} did not join within {patience:?}, or left again", names.join(", ")))
}
