//! What the calls of one track use in turn on a CPU: links, Programs and a runner.

use std::collections::HashMap;

use anyccl_plan::LinkId;
use anyccl_runner::{Direction, Fault, Job, LEND_BYTES, Links, Loaded, Runner, Status};
use anyccl_transport::{
    Endpoint, Fingerprint, Home, LinkError, LinkKey, RING_DEPTH, Receiver, SINGLE_COPY_BYTES,
    Sender, Watch,
};

use super::choice::Choice;
use super::programs::Programs;
use super::setup::Past;
use super::single_copy::SingleCopies;
use super::{Core, setup};
use crate::call::Call;
use crate::call::check::Checked;
use crate::{Algorithm, Collective, DataType, ReduceOp};

struct Link {
    key: LinkKey,
    sender: Option<Sender>,
    receiver: Option<Receiver>,
}

/// All that the setting up of a call with even parts depends on, besides its buffers and number.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Form {
    count: usize,
    root: usize,
    tag: u32,
    collective: Collective,
    data_type: DataType,
    op: ReduceOp,
    algorithm: Option<Algorithm>,
}

/// A Program, as it was set up for its last call. Jobs repeat their calls, and for a tiny message
/// setting up takes as long as sending.
#[derive(Default)]
struct Prepared {
    /// The calls that need no more setting up.
    form: Option<Form>,
    loaded: Loaded,
    job: Job,
    /// The call, as the ranks compare it.
    fingerprint: Fingerprint,
    is_plan: bool,
}

#[derive(Default)]
pub struct Station {
    links: Vec<Link>,
    link_positions: HashMap<LinkKey, u32>,
    /// Whether any sender here needs flushing.
    buffered: bool,
    programs: Programs<Prepared>,
    runner: Runner,
    past: Past,
    single_copies: SingleCopies,
}

impl Station {
    /// Gets ready for a call, and gives its fingerprint.
    #[inline(always)]
    pub fn start(
        &mut self,
        core: &Core,
        call: &Call<'_>,
        checked: Checked,
        number: u64,
    ) -> Fingerprint {
        let &Call { count, root, tag, collective, data_type, op, algorithm, .. } = call;
        let form = Form { count, root, tag, collective, data_type, op, algorithm };
        let form = (!collective.is_uneven()).then_some(form);
        if form.is_some() && self.programs.select_any(|prepared| prepared.form == form) {
            self.programs.current().loaded.rewind();
        } else {
            self.set_up(core, call, checked, form);
        }
        let Prepared { job, fingerprint, is_plan, .. } = self.programs.current();
        (job.input, job.output) = (call.send, call.recv);
        let fingerprint = fingerprint.stamped(number as u32, fingerprint.parts);
        job.fingerprint = self.past.stamp(&fingerprint, collective);
        // In place, the output has just been read, and so is in the cache already.
        job.bypass_cache = checked.send_bytes + checked.recv_bytes > core.cache_bytes
            && !(call.send == call.recv && checked.send_bytes > 0);
        // Finding what can be lent is too slow for a Program of any length.
        if checked.send_bytes.max(checked.recv_bytes) >= LEND_BYTES && !*is_plan {
            self.lend(core, call, checked);
        }
        fingerprint
    }

    #[inline(never)]
    fn lend(&mut self, core: &Core, call: &Call<'_>, checked: Checked) {
        // A rank that only sends returns without its peers if its link's slots hold the message, and
        // programs count on that.
        let buffered = RING_DEPTH * core.endpoint.slot_size().bytes();
        let may_only_send = call.collective.is_point_to_point() || call.collective.has_root();
        let part_bytes = call.count.saturating_mul(call.data_type.size());
        if may_only_send && part_bytes <= buffered {
            return;
        }
        let buffers =
            [(call.send, checked.send_bytes), (call.recv.cast_const(), checked.recv_bytes)];
        let mut homes =
            buffers.map(|(start, bytes)| anyccl_host::file_around(start, bytes).map(Home::File));
        // Only here does every rank make the same copies, so that it can time both ways for itself.
        let is_single = matches!(call.collective, Collective::AllGather | Collective::AllToAll)
            && part_bytes >= SINGLE_COPY_BYTES
            && self.wants_single_copy(core, call.collective, part_bytes);
        let Prepared { loaded, job, .. } = self.programs.current();
        if is_single && homes.iter().any(Option::is_none) {
            homes = homes.map(|home| home.or(Some(Home::Process)));
            // The kernel writes through the cache, and a mix of the two kinds of store is slowest.
            job.bypass_cache = false;
        }
        self.runner.lend_from(homes, loaded, job, call.collective.reduces());
    }

    /// Whether this call is to leave messages in ordinary memory, and some peer can read them there.
    fn wants_single_copy(&mut self, core: &Core, collective: Collective, bytes: usize) -> bool {
        if core.single_copy == Some(false) {
            return false;
        }
        let mut can_be_read = false;
        for &link in self.programs.current().loaded.links() {
            let Link { sender, receiver, .. } = &mut self.links[link as usize];
            receiver.iter_mut().for_each(Receiver::welcome_addresses);
            can_be_read |= sender.as_ref().is_some_and(Sender::can_be_read);
        }
        let is_wanted =
            core.single_copy.unwrap_or_else(|| self.single_copies.start(collective, bytes));
        is_wanted && can_be_read
    }

    /// Lets the caller of a failed call have its buffers back, though peers may be reading them.
    pub fn recall_loans(&mut self) {
        self.links.iter_mut().flat_map(|link| &mut link.sender).for_each(Sender::recall);
    }

    #[inline(never)]
    fn set_up(&mut self, core: &Core, call: &Call<'_>, checked: Checked, form: Option<Form>) {
        let (key, job) = setup::describe(core, call, checked);
        let (links, positions) = (&mut self.links, &mut self.link_positions);
        let position = |id: &LinkId| {
            position(links, positions, LinkKey { peer: id.peer, channel: id.channel })
        };
        let prepared = self.programs.select(key, || Prepared {
            loaded: Loaded::new(setup::build(core, key, call.root), position),
            is_plan: matches!(key.algorithm, Choice::Plan(_)),
            ..Prepared::default()
        });
        // A plan's set-up depends on the placement too.
        prepared.form = form.filter(|_| !prepared.is_plan);
        (prepared.job, prepared.fingerprint) = (job, job.fingerprint);
        let loaded = &mut prepared.loaded;
        let split = loaded.program().split;
        setup::lay_out(&mut loaded.geometry, core, call, checked, (key.algorithm, split));
        let message_bytes = setup::message_bytes(core, call, loaded.program());
        self.runner.start(loaded, message_bytes);
    }

    /// Advances the call. It is done once its messages no longer need this process.
    ///
    /// # Safety
    ///
    /// It has been [started](Self::start), and its buffers are valid.
    #[inline(always)]
    pub unsafe fn poll(&mut self, core: &Core, watch: &mut Watch) -> Result<Status, Fault> {
        let Prepared { loaded, job, .. } = self.programs.current();
        let (all, buffered) = (&mut self.links[..], &mut self.buffered);
        let mut links = OpeningLinks { all, buffered, endpoint: &core.endpoint };
        // SAFETY: the caller's promise. The call was checked, and all Programs are verified.
        let mut status =
            unsafe { self.runner.poll(loaded, job, core.kernels(), &mut links, watch) }?;
        if self.buffered {
            for &link in loaded.links() {
                let Some(sender) = &mut self.links[link as usize].sender else { continue };
                let flushed = sender.flush(watch).map_err(|error| Fault::Link(link, error))?;
                if !flushed && status == Status::Done {
                    status = Status::Blocked(link, Direction::Send);
                }
            }
        }
        if status == Status::Done {
            self.single_copies.finish();
        }
        Ok(status)
    }

    /// The rank at the other end of a link.
    pub fn peer(&self, link: u32) -> u32 {
        self.links[link as usize].key.peer
    }

    /// The call of the next message from `peer`, if that has come.
    pub fn peek(
        &mut self,
        core: &Core,
        peer: usize,
        watch: &mut Watch,
    ) -> Result<Option<Fingerprint>, LinkError> {
        let key = LinkKey::point_to_point(peer as u32);
        let link = position(&mut self.links, &mut self.link_positions, key);
        let (all, buffered) = (&mut self.links[..], &mut self.buffered);
        match (OpeningLinks { all, buffered, endpoint: &core.endpoint }).receiver(link)? {
            Some(receiver) => receiver.peek_fingerprint(watch),
            None => {
                watch.wait_blindly();
                Ok(None)
            }
        }
    }
}

fn position(links: &mut Vec<Link>, positions: &mut HashMap<LinkKey, u32>, key: LinkKey) -> u32 {
    *positions.entry(key).or_insert_with(|| {
        links.push(Link { key, sender: None, receiver: None });
        links.len() as u32 - 1
    })
}

/// Fetches each end from the endpoint when it is first used.
struct OpeningLinks<'a> {
    all: &'a mut [Link],
    buffered: &'a mut bool,
    endpoint: &'a Endpoint,
}

impl Links for OpeningLinks<'_> {
    #[inline(always)]
    fn sender(&mut self, link: u32) -> Result<Option<&mut Sender>, LinkError> {
        let link = &mut self.all[link as usize];
        if link.sender.is_none() {
            *self.buffered |= link.fetch_sender(self.endpoint)?;
        }
        Ok(link.sender.as_mut())
    }

    #[inline(always)]
    fn receiver(&mut self, link: u32) -> Result<Option<&mut Receiver>, LinkError> {
        let link = &mut self.all[link as usize];
        if link.receiver.is_none() {
            link.fetch_receiver(self.endpoint)?;
        }
        Ok(link.receiver.as_mut())
    }
}

impl Link {
    /// Says whether it now has a sender that needs flushing.
    #[cold]
    fn fetch_sender(&mut self, endpoint: &Endpoint) -> Result<bool, LinkError> {
        self.sender = endpoint.take_sender(self.key)?;
        Ok(self.sender.as_ref().is_some_and(Sender::needs_flushing))
    }

    #[cold]
    fn fetch_receiver(&mut self, endpoint: &Endpoint) -> Result<(), LinkError> {
        self.receiver = endpoint.take_receiver(self.key)?;
        Ok(())
    }
}
