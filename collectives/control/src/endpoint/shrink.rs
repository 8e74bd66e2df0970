//! Making a communicator of the ranks that survive, over the control plane alone.

use std::sync::mpsc::{Receiver, sync_channel};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::Endpoint;
use super::pending::PendingEndpoint;
use crate::membership::shrink_task::tell_shrink_task;
use crate::peers::PeerInfo;
use crate::protocol::shrink::{EncodedInfo, Outcome};
use crate::state::CommState;
use crate::state::application::ApplicationComm;
use crate::state::marker::Marker;
use crate::state::shrinks::{ShrinkCall, ShrinkEvent};
use crate::wording::names;
use crate::{Failure, FailureKind};

impl Endpoint {
    /// Joins a communicator of the ranks that live and that no rank excludes, and gives their
    /// ranks in this one. `calls` is how many collective calls this rank has made.
    pub fn shrink(
        &self,
        pending: PendingEndpoint,
        exclude: Vec<u32>,
        calls: u64,
        allows_minority: bool,
    ) -> Result<(Self, Vec<u32>), Failure> {
        let info = EncodedInfo(pending.info().to_bytes().into());
        let timeout = pending.profile.timeout;
        let comm = &self.comm;
        comm.app.set_shrinking(Arc::downgrade(comm));
        let outcome = self.enter(Some(info), exclude, calls, allows_minority, timeout).recv();
        let joined = outcome
            .map_err(|_| FailureKind::System.because("the control thread has stopped"))
            .and_then(|outcome| self.go_on(pending, outcome));
        comm.app.set_shrinking(Weak::new());
        joined.map_err(|failure| comm.naming().present(failure))
    }

    fn go_on(
        &self,
        pending: PendingEndpoint,
        Outcome { members, absent, unheard, .. }: Outcome<EncodedInfo>,
    ) -> Result<(Self, Vec<u32>), Failure> {
        if !absent.is_empty() {
            let timeout = pending.profile.timeout;
            let problem = format!("{} did not join the shrink for {timeout:?}", names(&absent));
            return Err(FailureKind::Timeout.because(problem).blaming(absent));
        }
        if !members.contains_key(&self.rank()) {
            let problem = format!("rank {} was excluded from the shrink by a peer", self.rank());
            return Err(FailureKind::Remote.because(problem));
        }
        if !unheard.is_empty() {
            let problem = format!(
                "the shrink has no majority: {} cannot be reached, but may be alive and go on too; \
                 ANYCCL_SHRINK_MINORITY would go on regardless",
                names(&unheard)
            );
            return Err(FailureKind::Remote.because(problem).blaming(unheard));
        }
        let decode = |(rank, EncodedInfo(bytes)): (&u32, &EncodedInfo)| {
            let problem =
                || format!("rank {rank} has joined the shrink with an unreadable address");
            PeerInfo::from_bytes(bytes).ok_or_else(|| FailureKind::Remote.because(problem()))
        };
        let infos = members.iter().map(decode).collect::<Result<_, _>>()?;
        if members.len() < self.size() as usize {
            let CommState { shrinks, peers, rank, .. } = &*self.comm;
            let listener = &peers.infos[*rank as usize].address;
            shrinks.own_marker.get_or_init(|| Marker::new(listener).map(Arc::new));
        }
        let ranks = members.into_keys().collect();
        // A probe would depend on rank 0, and a shrink must outlast any rank.
        Ok((self.join_child(pending, infos, false)?, ranks))
    }

    /// Tells the ranks that [`shrink`](Self::shrink) not to wait for this one, nor for `exclude`.
    pub fn stay_out_of_shrink(&self, exclude: Vec<u32>, calls: u64) {
        self.enter(None, exclude, calls, false, Duration::ZERO);
    }

    fn enter(
        &self,
        info: Option<EncodedInfo>,
        mut exclude: Vec<u32>,
        calls: u64,
        allows_minority: bool,
        timeout: Duration,
    ) -> Receiver<Outcome<EncodedInfo>> {
        exclude.retain(|&rank| rank < self.size());
        // Ranks may have got unequally far before a failure, and get no further after it.
        let has_failed = self.has_failed() || !self.comm.departures.announced().is_empty();
        let (made, calls) = (calls, if has_failed { u64::MAX } else { calls });
        let failure = self.comm.status.failure();
        let has_aborted = failure.is_some_and(|failure| failure.kind == FailureKind::Aborted);
        let progress = if has_aborted { made } else { calls };
        let (reply, outcome) = sync_channel(1);
        let call = Box::new(ShrinkCall {
            info,
            calls,
            progress,
            exclude,
            allows_minority,
            timeout,
            reply,
        });
        tell_shrink_task(&self.comm, ShrinkEvent::Called(call), |work| {
            drop(self._thread.spawn(work))
        });
        outcome
    }
}
