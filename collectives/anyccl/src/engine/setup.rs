//! What a call comes to for any runner: a Program, a geometry and a job.

use anyccl_hal::{Reduction, Scalar};
use anyccl_plan::{Geometry, Inputs, Placement, Plan, Program, Region, Shape, lower};
use anyccl_runner::Job;
use anyccl_transport::{Fingerprint, LinkKey, RING_DEPTH};

use super::Core;
use super::choice::{Choice, Facts};
use super::programs::Key;
use crate::call::Call;
use crate::call::check::Checked;
use crate::call::sides::{Side, sides};
use crate::log::{self, Level};
use crate::{Algorithm, Collective, Parts};

/// Below this, what a message costs outweighs what a finer pipeline gains.
const SHORTEST_MESSAGE: usize = 16 << 10;

/// Chooses a call's Program. The job has no buffers and no call number yet.
#[inline(always)]
pub fn describe(core: &Core, call: &Call<'_>, checked: Checked) -> (Key, Job) {
    let collective = call.collective;
    let factor = call.op.factor().filter(|_| collective.reduces());
    let (fingerprint, bytes) = shared_facts(call, core.size);
    let root = if collective.has_root() { fingerprint.root } else { 0 };
    let (data_type, asked) = (call.data_type, call.algorithm);
    let facts = Facts { collective, data_type, op: call.op, bytes, root, asked };
    let algorithm = core.chooser.choose(facts);
    let key = Key {
        root,
        collective,
        algorithm,
        is_staged: matches!(algorithm, Choice::Plan(plan) if needs_staging(core, call, checked, plan)),
        inputs: if factor.is_some() { Inputs::Scaled } else { Inputs::Plain },
    };
    let (operator, finish) = (call.op.operator(), call.op.finish(core.size as u32));
    let job = Job {
        fingerprint: Fingerprint { algorithm: algorithm.code(), ..fingerprint },
        private_sizes: collective.has_private_sizes(),
        reduction: Reduction { data_type: call.data_type, operator, finish },
        factor: factor.unwrap_or(Scalar(0)),
        ..Job::default()
    };
    (key, job)
}

#[inline(never)]
fn needs_staging(core: &Core, call: &Call<'_>, checked: Checked, plan: u8) -> bool {
    let (send, recv) = (call.send.addr(), call.recv.addr());
    let overlap = send < recv + checked.recv_bytes && recv < send + checked.send_bytes;
    let placement = if overlap { Placement::InPlace } else { Placement::OutOfPlace };
    core.chooser.plan(plan).proved.needs_staging(call.count, placement)
}

/// Sets where the chunks of a call lie, for a Program that cuts its count into `split`.
#[inline(always)]
pub fn lay_out(
    geometry: &mut Geometry,
    core: &Core,
    call: &Call<'_>,
    checked: Checked,
    (algorithm, split): (Choice, u32),
) {
    let (send, recv) = sides(call.collective, call.root == core.rank);
    let size = call.data_type.size();
    for (layout, side, bytes, parts) in [
        (&mut geometry.input, send, checked.send_bytes, &call.send_parts),
        (&mut geometry.output, recv, checked.recv_bytes, &call.recv_parts),
    ] {
        let region = |(start, count)| Region { offset: start * size, len: count * size };
        match side {
            _ if matches!(algorithm, Choice::Plan(_)) => {
                let chunk = call.count.div_ceil(split as usize) * size;
                layout.set_parts(bytes, call.count * size, chunk, split);
            }
            Side::Uneven => layout.set_uneven(parts.iter().map(region)),
            Side::Even => layout.set_even(call.count * size, bytes),
            Side::Single | Side::Unused => layout.set_split(bytes, split),
        }
    }
}

/// The most that a host runner's message carries. Where data flows one way, the reader idles during
/// the first message and the writer during the last. So such a call takes shorter ones, as long as they
/// leave half of a ring for its next call.
#[inline(always)]
pub fn message_bytes(core: &Core, call: &Call<'_>, program: &Program) -> usize {
    let slot = core.endpoint.slot_size().bytes();
    let flows_one_way = matches!(call.collective, Collective::Broadcast | Collective::Reduce);
    if !(flows_one_way && core.is_close_knit && program.widest <= 1 && program.split <= 1) {
        return slot;
    }
    let share = (call.count * call.data_type.size()).div_ceil(RING_DEPTH / 2);
    share.next_power_of_two().clamp(SHORTEST_MESSAGE, slot)
}

/// Builds a Program, and starts to open all of its links side by side.
#[cold]
pub fn build(core: &Core, key: Key, peer: usize) -> Program {
    let rank = core.rank;
    let mut program = match key.algorithm {
        Choice::BuiltIn(algorithm) => {
            log::emit(
                Level::Debug,
                format_args!("rank {rank} runs {} by {algorithm}", key.collective),
            );
            lower(&built_in(core, key, algorithm, peer), key.inputs)
        }
        Choice::Plan(position) => {
            let plan = core.chooser.plan(position);
            let (label, how) =
                (&plan.label, if key.is_staged { ", on copies of its buffers" } else { "" });
            log::emit(
                Level::Info,
                format_args!("rank {rank} runs {} by the plan {label}{how}", key.collective),
            );
            plan.proved.program(rank as u32, key.is_staged, key.inputs)
        }
    };
    for link in &mut program.links {
        if key.collective.is_point_to_point() {
            link.channel = LinkKey::POINT_TO_POINT_CHANNEL;
        }
        core.endpoint.open(LinkKey { peer: link.peer, channel: link.channel });
    }
    program
}

fn built_in(core: &Core, key: Key, algorithm: Algorithm, peer: usize) -> Plan {
    match key.collective {
        Collective::Send => Plan::send(peer as u32),
        Collective::Recv => Plan::recv(peer as u32),
        collective => {
            let shape = Shape { collective, ranks: core.size as u32, root: key.root };
            let plan = algorithm.plan_on(&core.topology, shape, core.rank as u32);
            plan.expect("the decision table only gives algorithms that serve the collective")
        }
    }
}

/// What all ranks of a call must agree on, and the size from which they choose its algorithm.
#[inline(always)]
pub fn shared_facts(call: &Call<'_>, ranks: usize) -> (Fingerprint, usize) {
    let collective = call.collective;
    let uneven = |parts| {
        let (total, digest) = summarise(parts);
        (total, digest, total)
    };
    let (count, parts, elements) = match sides(collective, true) {
        _ if collective.has_private_sizes() => (0, 0, 0),
        (Side::Unused, Side::Unused) => {
            return (Fingerprint { operation: collective as u8, ..Fingerprint::default() }, 0);
        }
        (Side::Uneven, _) => uneven(&call.send_parts),
        (_, Side::Uneven) => uneven(&call.recv_parts),
        (Side::Even, _) | (_, Side::Even) => (call.count, 0, call.count.saturating_mul(ranks)),
        _ => (call.count, 0, call.count),
    };
    let fingerprint = Fingerprint {
        count: count as u64,
        parts,
        root: match collective {
            Collective::Send | Collective::Recv => call.tag,
            _ if collective.has_root() => call.root as u32,
            _ => 0,
        },
        operation: if collective == Collective::Recv { Collective::Send } else { collective } as u8,
        data_type: call.data_type as u8,
        operator: if collective.reduces() { call.op.code() } else { 0 },
        ..Fingerprint::default()
    };
    (fingerprint, elements.saturating_mul(call.data_type.size()))
}

/// The total count, and a digest of the counts.
fn summarise(parts: &Parts<'_>) -> (usize, u32) {
    let (total, digest) = parts.counts.iter().fold((0usize, 0u64), |(total, digest), &count| {
        (total.saturating_add(count), mix(digest, count as u64))
    });
    (total, (digest >> 32) as u32)
}

/// A digest of a track's calls that had a root. Ranks can end such a call though they disagree, so
/// every later message carries this, and the first to arrive shows it. The runner kernel has the same
/// function, for replays.
#[derive(Clone, Copy, Default)]
pub struct Past(pub u32);

impl Past {
    /// What the messages of a call carry. The call then joins the past.
    #[inline(always)]
    pub fn stamp(&mut self, call: &Fingerprint, collective: Collective) -> Fingerprint {
        let stamped = call.stamped(call.sequence, call.parts ^ self.0);
        if collective.has_root() {
            let words = bytemuck::cast::<_, [u64; 3]>(stamped);
            self.0 = (words.into_iter().fold(0, mix) >> 32) as u32;
        }
        stamped
    }
}

#[inline(always)]
fn mix(digest: u64, word: u64) -> u64 {
    // An odd multiplier, from the golden ratio, whose products differ in their high bits.
    (digest.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
