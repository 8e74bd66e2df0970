//! Settling at start-up what the ranks choose their algorithms from, and asking the cost model.

use std::time::Duration;

use anyccl_control::Endpoint;
use anyccl_exec::call::{Call, Extents};
use anyccl_exec::log::{self, Level};
use anyccl_exec::select::{Facts, NamedPlan, shared_facts};
use anyccl_exec::{RankContext, Selector};
use anyccl_plan::{DecisionTable, JobShape, Model, Policy, Seat, Shape, Simulation, Topology};

use crate::config::Settings;
use crate::config::plans::Wish;
use crate::{Compression, Error, Keyword, Result, Transport};

fn model_for(endpoint: &Endpoint) -> Model {
    let model = Model { slot_bytes: endpoint.slot_size().bytes(), ..Model::default() };
    let model = endpoint.worst_nics().map_or(model, |(nics, speed)| model.with_nics(nics, speed));
    endpoint.worst_peer_link().map_or(model, |(wiring, speed)| model.with_peer_links(wiring, speed))
}

pub fn selector_for(endpoint: &Endpoint, settings: &Settings) -> Selector {
    let mut topology = Topology::new((0..).zip(endpoint.hosts()).map(|(rank, host)| Seat {
        host,
        island: endpoint.backend_of(rank),
        on_device: endpoint.has_device(rank),
    }));
    // Stored tables know nothing of quotas, so the job's shape leaves those out.
    topology.oversubscribed = endpoint.lacks_cores_anywhere();
    let (model, is_first_rank) = (model_for(endpoint), endpoint.rank() == 0);
    let mut transports = (0..endpoint.size()).map(|peer| endpoint.transport_to(peer));
    let transport = transports.find(|&it| it != Transport::Shm).unwrap_or(Transport::Shm).name();
    let job = JobShape::new(&topology, |it| endpoint.backend_of(it), transport, model.slot_bytes);
    topology.oversubscribed = endpoint.is_crowded_anywhere();

    let policy =
        Policy { forced: settings.algorithm.built_in(), deterministic: settings.deterministic };
    let fitting =
        settings.plans.0.iter().filter(|it| it.proved.schedule().ranks() == topology.ranks());
    let is_forced =
        |plan: &NamedPlan| matches!(&settings.algorithm, Wish::Named(it) if *it == plan.label);
    let plans: Vec<_> = fitting.map(|plan| (plan.clone(), is_forced(plan))).collect();
    let warn = |news: std::fmt::Arguments<'_>| is_first_rank.then(|| log::emit(Level::Warn, news));
    if let Wish::Named(label) = &settings.algorithm
        && !plans.iter().any(|&(_, is_forced)| is_forced)
    {
        warn(format_args!(
            "the plan {label} is not for {} ranks, and so is not used",
            topology.ranks()
        ));
    }
    for (plan, _) in
        plans.iter().filter(|(it, is_forced)| !is_forced && !it.proved.report().ranks_fold_alike)
    {
        let label = &plan.label;
        warn(format_args!(
            "the ranks of the plan {label} fold in different orders, so it serves floats only if ANYCCL_ALGO names it"
        ));
    }
    let mut table = DecisionTable::new(&topology, &model, policy);
    match settings.tunings.find(&job) {
        Ok(Some(tuning)) => table = table.tuned(tuning, policy),
        Err(why) if is_first_rank => log::emit(Level::Info, format_args!("not tuned: {why}")),
        _ => {}
    }
    let compression =
        if topology.islands().len() > 1 { settings.compress } else { Compression::Off };
    Selector { topology, job, table, policy, compression, plans }
}

/// What the cost model makes of a checked call, if it were alone and ran a built-in algorithm.
pub fn estimate(context: &RankContext, call: &Call<'_>, extents: Extents) -> Result<Duration> {
    let (&Call { collective, data_type, op, root, .. }, topology) =
        (call, &context.selector.topology);
    let bytes = extents.send_bytes.max(extents.recv_bytes);
    let model = model_for(&context.endpoint);
    if collective.is_point_to_point() {
        let link = model.link(topology.class_between(context.rank as u32, root as u32));
        let transfer = Duration::from_secs_f64(bytes as f64 / link.bytes_per_second as f64);
        return Ok(link.latency + link.overhead + transfer);
    }
    let root = if collective.has_root() { root as u32 } else { 0 };
    let shape = Shape { collective, ranks: context.size as u32, root };
    let bytes = shared_facts(call, context.size).1.max(bytes);
    let facts = Facts { collective, data_type, op, bytes, root, asked: call.algorithm };
    let simulation = Simulation::new(topology, model, context.selector.built_in(facts), shape);
    let simulation = simulation.map_err(|error| Error::Unsupported(error.to_string()))?;
    Ok(Duration::from_secs_f64(simulation.predict(bytes).seconds))
}
