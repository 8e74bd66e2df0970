//! Which algorithm a call runs: one of the user's plans if it fits, or else a built-in.

mod cache;
mod choice;
mod fingerprint;

use std::sync::Arc;

use anyccl_hal::{Compression, DataType, Operator, Quantization};
use anyccl_plan::custom::Proved;
use anyccl_plan::{Algorithm, Collective, DecisionTable, JobShape, Policy, Topology};
pub(crate) use cache::{Key, ProgramCache};
pub use choice::{Choice, MOST_PLANS};
pub use fingerprint::shared_facts;
pub(crate) use fingerprint::{HANDED_OVER, RootedCallDigest, mix};

use crate::call::ReduceOp;

/// A user's plan, as a communicator knows it.
#[derive(Debug)]
pub struct NamedPlan {
    /// The plan.
    pub proved: Proved,
    /// Its name, with a prefix if a built-in has that too.
    pub label: String,
    /// What the ranks compare.
    pub digest: [u8; 32],
}

/// All that a choice depends on. Every rank of a call has the same.
#[derive(Clone, Copy)]
pub struct Facts {
    /// The operation.
    pub collective: Collective,
    /// The type of the elements.
    pub data_type: DataType,
    /// The operator, if it reduces.
    pub op: ReduceOp,
    /// The size of the larger buffer.
    pub bytes: usize,
    /// The root, or 0.
    pub root: u32,
    /// The algorithm that the call asks for.
    pub asked: Option<Algorithm>,
}

/// What the ranks have agreed on at start-up, from which they all choose alike.
pub struct Selector {
    /// Where the ranks are.
    pub topology: Topology,
    /// What a tuning table must have been made for.
    pub job: JobShape,
    /// The choices among the built-in algorithms.
    pub table: DecisionTable,
    /// What the settings force.
    pub policy: Policy,
    /// It is off if all ranks are one island.
    pub compression: Compression,
    /// Those for this number of ranks, each with whether it is forced.
    pub plans: Vec<(Arc<NamedPlan>, bool)>,
}

impl Selector {
    /// The choice for a call.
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
        let algorithm = self.table.choose(collective, bytes, asked);
        match self.quantization(facts) {
            None => algorithm,
            Some(_) => algorithm.for_compression(collective, &self.topology),
        }
    }

    /// What crosses between islands, if the call runs a built-in and is compressed.
    #[inline]
    pub fn quantization(&self, facts: Facts) -> Option<Quantization> {
        Quantization::new(self.compression, facts.data_type).filter(|_| {
            facts.collective.is_compressed(facts.bytes) && facts.op.operator() == Operator::Sum
        })
    }

    /// The plan that a choice names.
    pub fn plan(&self, position: u8) -> &NamedPlan {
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
        let merit = |(position, &(ref plan, is_forced)): (usize, &(Arc<NamedPlan>, bool))| {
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
