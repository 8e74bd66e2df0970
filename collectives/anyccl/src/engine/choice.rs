//! Which algorithm a call runs: one of the user's plans if it fits, or else a built-in.

use std::sync::Arc;

use anyccl_plan::{DecisionTable, JobShape, Model, Policy, Topology};

use crate::config::Settings;
use crate::config::plans::{Loaded, MOST_PLANS, Wish};
use crate::log::{self, Level};
use crate::{Algorithm, Collective, DataType, ReduceOp};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    BuiltIn(Algorithm),
    /// A position among the communicator's plans.
    Plan(u8),
}

impl Choice {
    /// As a fingerprint has it.
    #[inline]
    pub fn code(self) -> u8 {
        match self {
            Self::BuiltIn(algorithm) => algorithm as u8,
            Self::Plan(position) => MOST_PLANS as u8 + position,
        }
    }
}

/// All that a choice depends on. Every rank of a call has the same.
#[derive(Clone, Copy)]
pub struct Facts {
    pub collective: Collective,
    pub data_type: DataType,
    pub op: ReduceOp,
    /// The size of the larger buffer.
    pub bytes: usize,
    pub root: u32,
    pub asked: Option<Algorithm>,
}

pub struct Chooser {
    pub table: DecisionTable,
    pub job: JobShape,
    /// Those for this number of ranks, each with whether it is forced.
    plans: Vec<(Arc<Loaded>, bool)>,
    policy: Policy,
}

impl Chooser {
    pub fn new(
        topology: &Topology,
        model: &Model,
        job: JobShape,
        settings: &Settings,
        is_first_rank: bool,
    ) -> Self {
        let policy =
            Policy { forced: settings.algorithm.built_in(), deterministic: settings.deterministic };
        let fitting =
            settings.plans.0.iter().filter(|it| it.proved.schedule().ranks() == topology.ranks());
        let is_forced =
            |plan: &Loaded| matches!(&settings.algorithm, Wish::Named(it) if *it == plan.label);
        let plans: Vec<_> = fitting.map(|plan| (plan.clone(), is_forced(plan))).collect();
        let warn =
            |news: std::fmt::Arguments<'_>| is_first_rank.then(|| log::emit(Level::Warn, news));
        if let Wish::Named(label) = &settings.algorithm
            && !plans.iter().any(|&(_, is_forced)| is_forced)
        {
            warn(format_args!(
                "the plan {label} is not for {} ranks, and so is not used",
                topology.ranks()
            ));
        }
        for (plan, _) in plans
            .iter()
            .filter(|(it, is_forced)| !is_forced && !it.proved.report().ranks_fold_alike)
        {
            let label = &plan.label;
            warn(format_args!(
                "the ranks of the plan {label} fold in different orders, so it serves floats only if ANYCCL_ALGO names it"
            ));
        }
        let mut table = DecisionTable::new(topology, model, policy);
        match settings.tunings.find(&job) {
            Ok(Some(tuning)) => table = table.tuned(tuning, policy),
            Err(why) if is_first_rank => log::emit(Level::Info, format_args!("not tuned: {why}")),
            _ => {}
        }
        Self { table, job, plans, policy }
    }

    #[inline]
    pub fn choose(&self, facts: Facts) -> Choice {
        let plan = if self.plans.is_empty() { None } else { self.find_plan(facts) };
        plan.unwrap_or_else(|| Choice::BuiltIn(self.built_in(facts)))
    }

    /// The choice if no plan fits.
    #[inline]
    pub fn built_in(&self, facts: Facts) -> Algorithm {
        let Facts { collective, data_type, op, bytes, asked, .. } = facts;
        // An integer type cannot hold a partial result.
        if op == ReduceOp::Avg && collective.reduces() && !data_type.is_float() {
            return self.table.choose_one_fold(collective, bytes, asked);
        }
        self.table.choose(collective, bytes, asked)
    }

    pub fn plan(&self, position: u8) -> &Loaded {
        &self.plans[usize::from(position)].0
    }

    #[inline(never)]
    fn find_plan(
        &self,
        Facts { collective, data_type, op, bytes, root, asked }: Facts,
    ) -> Option<Choice> {
        if bytes == 0
            || [asked, self.policy.forced].into_iter().flatten().any(|it| it.serves(collective))
        {
            return None;
        }
        let rounds = collective.reduces() && data_type.is_float();
        let averages = collective.reduces() && op == ReduceOp::Avg;
        // The least is the best: a forced plan before others, and then one that is meant for the size.
        let merit = |(position, &(ref plan, is_forced)): (usize, &(Arc<Loaded>, bool))| {
            let (schedule, report) = (plan.proved.schedule(), plan.proved.report());
            let is_for_size = schedule.sizes().contains(&(bytes as u64));
            let fits = schedule.collective() == Some(collective)
                && schedule.root().is_none_or(|own| own == root)
                && (!averages || (rounds && report.can_average))
                && (report.folds_in_rank_order || !rounds || !self.policy.deterministic)
                && (is_forced || (is_for_size && (report.ranks_fold_alike || !rounds)));
            fits.then_some((!is_forced, !is_for_size, position))
        };
        let best = self.plans.iter().enumerate().filter_map(merit).min();
        best.map(|(.., position)| Choice::Plan(position as u8))
    }
}
