//! A rank's calls in rounds, which must be stopped before their stream gets past a failed call.

use std::any::Any;
use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use anyccl_os::lock;

use crate::context::Launches;
use crate::device::Mapped;
use crate::device_queue::Port;
use crate::stream::GateWords;
use crate::{Error, RankContext};

#[derive(Default)]
pub struct Outstanding {
    halt_word: OnceLock<Mapped<AtomicU32>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    is_halted: bool,
    /// Each lasts until its engine has counted the call as ended.
    gates: VecDeque<Weak<GateWords>>,
    /// All that any call has sent on, by address.
    senders: HashMap<usize, Arc<Port>>,
}

impl Outstanding {
    pub fn of(context: &RankContext) -> Option<&Self> {
        context.launches.iter().find_map(|launches| (&**launches as &dyn Any).downcast_ref())
    }

    /// The device's address for a word that is zero until the [halt](Self::halt_all).
    pub fn halt_word(&self, context: &RankContext) -> anyccl_hal::Result<u64> {
        if let Some(word) = self.halt_word.get() {
            return Ok(word.on_device());
        }
        let word = context.resources.share()?;
        Ok(self.halt_word.get_or_init(|| word).on_device())
    }

    /// Takes in a call that is about to be queued, and has the halt word. Says whether it may be.
    pub fn add<'a>(
        &self,
        gate: &Arc<GateWords>,
        senders: impl Iterator<Item = &'a Arc<Port>>,
    ) -> bool {
        let mut state = lock(&self.state);
        while state.gates.front().is_some_and(|gate| gate.strong_count() == 0) {
            state.gates.pop_front();
        }
        state.gates.push_back(Arc::downgrade(gate));
        for port in senders {
            state.senders.entry(Arc::as_ptr(port).addr()).or_insert_with(|| port.clone());
        }
        !state.is_halted
    }

    /// Queued work cannot be withdrawn. From now on no peer trusts what it sends, and it opens no gate.
    pub fn halt_all(context: &RankContext) {
        Self::of(context).inspect(|outstanding| outstanding.halt());
    }

    fn halt(&self) {
        let mut state = lock(&self.state);
        if std::mem::replace(&mut state.is_halted, true) {
            return;
        }
        self.halt_word.get().inspect(|word| word.store(1, Ordering::SeqCst));
        if state.gates.iter().filter_map(Weak::upgrade).any(|gate| !gate.is_open()) {
            state.senders.values().for_each(|port| port.poison());
        }
    }
}

impl Launches for Outstanding {
    fn pause(&self) {
        self.halt();
    }

    fn abort(&self, _: &RankContext, _: &Error) {
        self.halt();
    }

    fn has_unretired_call(&self) -> bool {
        let state = lock(&self.state);
        state.gates.iter().filter_map(Weak::upgrade).any(|gate| gate.is_open())
    }
}
