//! What the calls of one queue use in turn on a CPU: links, Programs and an interpreter.

use anyccl_control::LinkKey;
use anyccl_hal::DataType;
use anyccl_plan::{Algorithm, Collective, LinkId};
use anyccl_transport::payload::{Backing, CMA_BYTES, ZERO_COPY_BYTES};
use anyccl_transport::{Fingerprint, Receiver, Sender, Watch};

use super::cma_trials::CmaTrials;
use super::links::{HostLink, LinkTable};
use super::op::if_open;
use super::{HostProgram, Interpreter, Links};
use crate::call::{Arguments, Call, Extents, ReduceOp};
use crate::select::{Choice, ProgramCache, RootedCallDigest};
use crate::{Fault, RankContext, Status, setup};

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
    stands_for: Option<Collective>,
}

/// A Program, as it was set up for its last call. Jobs repeat their calls, and for a tiny message
/// setting up takes as long as sending.
#[derive(Default)]
struct Prepared {
    /// The calls that need no more setting up.
    form: Option<Form>,
    loaded: HostProgram,
    arguments: Arguments,
    /// The call, as the ranks compare it.
    fingerprint: Fingerprint,
    is_plan: bool,
}

#[derive(Default)]
pub struct HostQueue {
    links: LinkTable,
    programs: ProgramCache<Prepared>,
    interpreter: Interpreter,
    past: RootedCallDigest,
    cma_trials: CmaTrials,
}

impl HostQueue {
    /// Gets ready for a call, and gives its fingerprint.
    #[inline(always)]
    pub fn start(
        &mut self,
        context: &RankContext,
        call: &Call<'_>,
        extents: Extents,
        number: u64,
    ) -> Fingerprint {
        let &Call { count, root, tag, collective, data_type, op, algorithm, stands_for, .. } = call;
        let form = Form { count, root, tag, collective, data_type, op, algorithm, stands_for };
        let form = (!collective.is_uneven()).then_some(form);
        if form.is_some()
            && self.programs.select_any(
                #[inline(always)]
                |prepared| prepared.form == form,
            )
        {
            self.programs.current().loaded.rewind();
        } else {
            self.set_up(context, call, extents, form);
        }
        let Prepared { arguments, fingerprint, is_plan, .. } = self.programs.current();
        (arguments.input, arguments.output) = (call.send, call.recv);
        let fingerprint = fingerprint.stamped(number as u32, fingerprint.parts);
        arguments.fingerprint = self.past.stamp(&fingerprint, collective);
        arguments.bypass_cache = extents.send_bytes + extents.recv_bytes > context.cache_bytes
            && overflows(context.cache_bytes, [call.send.addr(), call.recv.addr()], extents);
        // Finding the stable chunks is too slow for a Program of any length.
        if extents.send_bytes.max(extents.recv_bytes) >= ZERO_COPY_BYTES && !*is_plan {
            self.allow_zero_copy(context, call, extents);
        }
        fingerprint
    }

    #[inline(never)]
    fn set_up(
        &mut self,
        context: &RankContext,
        call: &Call<'_>,
        extents: Extents,
        form: Option<Form>,
    ) {
        let (key, arguments) = setup::describe(context, call, extents);
        let number = |id: &LinkId| self.links.number_of(setup::key_of(id));
        let prepared = self.programs.select(key, || Prepared {
            loaded: HostProgram::new(setup::build(context, key, call.root), number),
            is_plan: matches!(key.algorithm, Choice::Plan(_)),
            ..Prepared::default()
        });
        // A plan's set-up depends on the placement too.
        prepared.form = form.filter(|_| !prepared.is_plan);
        (prepared.arguments, prepared.fingerprint) = (arguments, arguments.fingerprint);
        let loaded = &mut prepared.loaded;
        let split = loaded.program().split;
        setup::lay_out(&mut loaded.geometry, context, call, extents, (key.algorithm, split));
        // A rank that writes more of a pool buffer than it has read must first fetch the rest.
        let evens_out = context.are_all_cpus && !arguments.private_sizes && !prepared.is_plan;
        self.interpreter.start(loaded, context.endpoint.slot_size().bytes(), evens_out);
    }

    #[inline(never)]
    fn allow_zero_copy(&mut self, context: &RankContext, call: &Call<'_>, extents: Extents) {
        if crate::zero_copy::must_buffer(call, context.endpoint.slot_size()) {
            return;
        }
        let part_bytes = call.count.saturating_mul(call.data_type.size());
        let buffers =
            [(call.send, extents.send_bytes), (call.recv.cast_const(), extents.recv_bytes)];
        let mut backings =
            buffers.map(|(start, bytes)| anyccl_host::file_around(start, bytes).map(Backing::File));
        // Only here does every rank make the same copies, so that it can time both ways for itself.
        let uses_cma = matches!(call.collective, Collective::AllGather | Collective::AllToAll)
            && part_bytes >= CMA_BYTES
            && self.wants_cma(context, call.collective, part_bytes);
        let Prepared { loaded, arguments, .. } = self.programs.current();
        if uses_cma && backings.iter().any(Option::is_none) {
            backings = backings.map(|backing| backing.or(Some(Backing::Process)));
            // The kernel writes through the cache, and a mix of the two kinds of store is slowest.
            arguments.bypass_cache = false;
        }
        self.interpreter.allow_zero_copy(backings, loaded, arguments, call.collective.reduces());
    }

    /// Whether this call is to leave messages in ordinary memory, and some peer can read them there.
    fn wants_cma(&mut self, context: &RankContext, collective: Collective, bytes: usize) -> bool {
        let setting = context.options.single_copy;
        if setting == Some(false) {
            return false;
        }
        let mut can_be_read = false;
        for &link in self.programs.current().loaded.links() {
            let HostLink { sender, receiver, .. } = &mut self.links.all[link as usize];
            receiver.iter_mut().for_each(Receiver::enable_cross_memory);
            can_be_read |= sender.as_ref().is_some_and(|it| it.capabilities().cross_memory);
        }
        setting.unwrap_or_else(|| self.cma_trials.start(collective, bytes)) && can_be_read
    }

    pub fn revoke_zero_copy(&mut self) {
        let senders = self.links.all.iter_mut().flat_map(|link| &mut link.sender);
        senders.for_each(Sender::revoke_zero_copy);
    }

    /// Advances the call. It is done once its messages no longer need this process.
    ///
    /// # Safety
    ///
    /// It has been [started](Self::start), and its buffers are valid.
    #[inline(always)]
    pub unsafe fn poll(
        &mut self,
        context: &RankContext,
        watch: &mut Watch,
    ) -> Result<Status, Fault> {
        let Prepared { loaded, arguments, .. } = self.programs.current();
        let links = &mut self.links.opening(&context.endpoint);
        // SAFETY: the caller's promise. The call was checked, and all Programs are verified.
        let mut status =
            unsafe { self.interpreter.poll(loaded, arguments, context.kernels(), links, watch) }?;
        if self.links.has_buffered {
            for &link in loaded.links() {
                let HostLink { key, sender, .. } = &mut self.links.all[link as usize];
                let Some(sender) = sender else { continue };
                let is_flushed = sender.flush(watch).map_err(|it| Fault::Link(key.peer, it))?;
                if !is_flushed && status == Status::Done {
                    status = Status::Blocked(key.peer);
                }
            }
        }
        if status == Status::Done {
            self.cma_trials.finish();
        }
        Ok(status)
    }

    /// The call of the next message from `peer`, if that has come.
    pub fn probe(
        &mut self,
        context: &RankContext,
        peer: u32,
        watch: &mut Watch,
    ) -> Result<Option<Fingerprint>, Fault> {
        let link = self.links.number_of(LinkKey::point_to_point(peer));
        let probed =
            if_open(self.links.opening(&context.endpoint).receiver(link), watch, Receiver::probe);
        probed.map_err(|error| Fault::Link(peer, error))
    }
}

/// Whether buffers that start there overflow the cache, and the output is not there already.
#[inline(never)]
fn overflows(cache_bytes: usize, [send, recv]: [usize; 2], extents: Extents) -> bool {
    let Extents { send_bytes, recv_bytes, .. } = extents;
    let shared = (send + send_bytes).min(recv + recv_bytes).saturating_sub(send.max(recv));
    // What is also input has just been read.
    shared < recv_bytes && send_bytes + recv_bytes - shared > cache_bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_in_place_overflows_alike_on_every_rank() {
        let overflows = |starts, send_bytes, recv_bytes| {
            overflows(100, starts, Extents { send_bytes, recv_bytes, are_on_device: [false; 2] })
        };
        assert!(overflows([0, 1000], 40, 80) && !overflows([0, 1000], 20, 80));
        assert!(!overflows([0, 0], 200, 200));
        for rank in 0..2 {
            assert!(!overflows([40 * rank, 0], 40, 80), "a small all-gather");
            assert!(overflows([60 * rank, 0], 60, 120), "a large one");
            assert!(!overflows([0, 60 * rank], 120, 60), "a reduce-scatter");
        }
    }
}
