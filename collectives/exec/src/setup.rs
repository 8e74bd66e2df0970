//! What a call comes to for any executor: a Program, a geometry and its arguments.

use anyccl_control::{ALL_PAIRS_CHANNEL, Endpoint, LinkKey};
use anyccl_hal::{Compression, Reduction, Scalar};
use anyccl_plan::{
    Algorithm, Collective, Compressor, Geometry, Inputs, LinkId, Placement, Plan, Program, Region,
    Shape, lower_with,
};
use anyccl_transport::Fingerprint;

use crate::RankContext;
use crate::call::{Arguments, Call, Extents, Side, sides};
use crate::log::{self, Level};
use crate::select::{Choice, Facts, Key, shared_facts};

/// Chooses a call's Program. The arguments have no buffers and no call number yet.
#[inline(always)]
pub fn describe(context: &RankContext, call: &Call<'_>, extents: Extents) -> (Key, Arguments) {
    let collective = call.collective;
    let factor = call.op.factor().filter(|_| collective.reduces());
    let (fingerprint, bytes) = shared_facts(call, context.size);
    let root = if collective.has_root() { fingerprint.root } else { 0 };
    let (data_type, asked) = (call.data_type, call.algorithm);
    let facts = Facts { collective, data_type, op: call.op, bytes, root, asked };
    let algorithm = context.selector.choose(facts);
    let key = Key {
        root,
        collective,
        algorithm,
        is_staged: matches!(algorithm, Choice::Plan(plan) if needs_staging(context, call, extents, plan)),
        inputs: if factor.is_some() { Inputs::Scaled } else { Inputs::Plain },
        quantization: (context.selector.quantization(facts))
            .filter(|_| matches!(algorithm, Choice::BuiltIn(_))),
    };
    let (operator, finish) = (call.op.operator(), call.op.finish(context.size as u32));
    let arguments = Arguments {
        fingerprint: Fingerprint {
            algorithm: algorithm.code() | fingerprint.algorithm,
            ..fingerprint
        },
        private_sizes: collective.has_private_sizes(),
        reduction: Reduction { data_type: call.data_type, operator, finish },
        factor: factor.unwrap_or(Scalar(0)),
        ..Arguments::default()
    };
    (key, arguments)
}

/// Whether a call's Program quantizes.
#[inline]
pub fn is_compressed(context: &RankContext, call: &Call<'_>, extents: Extents) -> bool {
    context.selector.compression != Compression::Off
        && describe(context, call, extents).0.quantization.is_some()
}

#[inline(never)]
fn needs_staging(context: &RankContext, call: &Call<'_>, extents: Extents, plan: u8) -> bool {
    let (send, recv) = (call.send.addr(), call.recv.addr());
    let overlap = send < recv + extents.recv_bytes && recv < send + extents.send_bytes;
    let placement = if overlap { Placement::InPlace } else { Placement::OutOfPlace };
    context.selector.plan(plan).proved.needs_staging(call.count, placement)
}

/// Sets where the chunks of a call lie, for a Program that cuts its count into `split`.
#[inline(always)]
pub fn lay_out(
    geometry: &mut Geometry,
    context: &RankContext,
    call: &Call<'_>,
    extents: Extents,
    (algorithm, split): (Choice, u32),
) {
    let (send, recv) = sides(call.collective, call.root == context.rank);
    let size = call.data_type.size();
    for (layout, side, bytes, parts) in [
        (&mut geometry.input, send, extents.send_bytes, &call.send_parts),
        (&mut geometry.output, recv, extents.recv_bytes, &call.recv_parts),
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

/// The link that a Program means.
pub fn key_of(link: &LinkId) -> LinkKey {
    LinkKey { peer: link.peer, channel: link.channel }
}

/// Builds a Program, and starts to open all of its links side by side.
#[cold]
pub fn build(context: &RankContext, key: Key, peer: usize) -> Program {
    let rank = context.rank;
    let mut program = match key.algorithm {
        Choice::BuiltIn(algorithm) => {
            let (collective, topology) = (key.collective, &context.selector.topology);
            let how = if key.quantization.is_some() { ", compressed" } else { "" };
            log::emit(
                Level::Debug,
                format_args!("rank {rank} runs {collective} by {algorithm}{how}"),
            );
            let compressor = (key.quantization).map(|quantization| Compressor {
                quantization,
                collective,
                topology,
                rank: rank as u32,
            });
            lower_with(&built_in(context, key, algorithm, peer), key.inputs, compressor)
        }
        Choice::Plan(position) => {
            let plan = context.selector.plan(position);
            let (label, how) =
                (&plan.label, if key.is_staged { ", on copies of its buffers" } else { "" });
            log::emit(
                Level::Info,
                format_args!("rank {rank} runs {} by the plan {label}{how}", key.collective),
            );
            plan.proved.program(rank as u32, key.is_staged, key.inputs)
        }
    };
    choose_channels(&context.endpoint, key, &mut program);
    program.links.iter().for_each(|link| context.endpoint.open(key_of(link)));
    program
}

/// Sends and all-pairs algorithms may use a link to every rank, and such links may have smaller slots.
fn choose_channels(endpoint: &Endpoint, key: Key, program: &mut Program) {
    if key.collective.is_point_to_point() {
        for link in &mut program.links {
            link.channel = LinkKey::POINT_TO_POINT_CHANNEL;
            program.message_limit = Some(endpoint.slot_size_of(key_of(link)).bytes());
        }
    } else if let Some(size) = endpoint.all_pairs_slot_size()
        && matches!(key.algorithm, Choice::BuiltIn(algorithm) if algorithm.links_all_pairs())
    {
        program.message_limit = Some(size.bytes());
        for link in program.links.iter_mut().filter(|link| !endpoint.is_direct_to(link.peer)) {
            link.channel = ALL_PAIRS_CHANNEL;
        }
    }
}

fn built_in(context: &RankContext, key: Key, algorithm: Algorithm, peer: usize) -> Plan {
    match key.collective {
        Collective::Send => Plan::send(peer as u32),
        Collective::Recv => Plan::recv(peer as u32),
        collective => {
            let shape = Shape { collective, ranks: context.size as u32, root: key.root };
            let plan = algorithm.plan_on(&context.selector.topology, shape, context.rank as u32);
            plan.expect("the decision table only gives algorithms that serve the collective")
        }
    }
}
