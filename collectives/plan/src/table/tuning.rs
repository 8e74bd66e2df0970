//! Measured choices, and the file that holds them.

use serde::{Deserialize, Serialize};

use super::JobShape;
use crate::{Algorithm, Collective};

const FORMAT: u64 = 1;

/// The algorithms that beat the default ones on one job. Other calls keep their default.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tuning {
    anyccl_tuning: u64,
    job: JobShape,
    rules: Vec<TunedRule>,
}

/// The algorithm for a collective's calls within a range of sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TunedRule {
    /// The operation.
    #[serde(with = "crate::by_name")]
    pub collective: Collective,
    /// The least size of the larger buffer.
    pub min_bytes: usize,
    /// The greatest.
    pub max_bytes: usize,
    /// What those calls use.
    #[serde(with = "crate::by_name")]
    pub algorithm: Algorithm,
}

/// Why rules or a file make no [`Tuning`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct TuningError(String);

impl Tuning {
    /// No larger file is read.
    pub const MOST_BYTES: usize = 1 << 20;

    /// Refuses rules that could not be followed, or that overlap.
    pub fn new(job: JobShape, rules: Vec<TunedRule>) -> Result<Self, TuningError> {
        let mut numbered: Vec<_> = (1..).zip(&rules).collect();
        if let Some((number, fault)) = numbered.iter().find_map(|(n, it)| Some((n, it.fault()?))) {
            return Err(TuningError(format!("rule {number}: {fault}")));
        }
        numbered.sort_by_key(|(_, rule)| (rule.collective as u8, rule.min_bytes));
        for (&(first, lower), &(second, upper)) in numbered.iter().zip(numbered.iter().skip(1)) {
            if lower.collective == upper.collective && upper.min_bytes <= lower.max_bytes {
                return Err(TuningError(format!(
                    "rules {first} and {second} are both for {} of {} bytes",
                    upper.collective, upper.min_bytes
                )));
            }
        }
        Ok(Self { anyccl_tuning: FORMAT, job, rules })
    }

    /// Reads a file's bytes.
    pub fn from_json(bytes: &[u8]) -> Result<Self, TuningError> {
        #[derive(Deserialize)]
        #[serde(expecting = "a JSON object")]
        struct Version {
            anyccl_tuning: u64,
        }
        if bytes.len() > Self::MOST_BYTES {
            return Err(TuningError(format!("it is larger than {} MiB", Self::MOST_BYTES >> 20)));
        }
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        // A later format may have any other fields, so its number is read first.
        let Version { anyccl_tuning } = serde_json::from_str(&text)
            .map_err(|error| TuningError(format!("it is no table from `anyccl tune`: {error}")))?;
        if anyccl_tuning != FORMAT {
            return Err(TuningError(format!(
                "it has format {anyccl_tuning}, and this release reads format {FORMAT}"
            )));
        }
        let Self { job, rules, .. } =
            serde_json::from_str(&text).map_err(|error| TuningError(error.to_string()))?;
        Self::new(job, rules)
    }

    /// The file's text.
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("it has only strings, numbers and lists") + "\n"
    }

    /// The shape that it serves.
    pub fn job(&self) -> &JobShape {
        &self.job
    }

    /// No two are for the same call.
    pub fn rules(&self) -> &[TunedRule] {
        &self.rules
    }
}

impl TunedRule {
    fn fault(&self) -> Option<String> {
        let Self { collective, min_bytes, max_bytes, algorithm } = *self;
        if !collective.is_tunable() {
            Some(format!("{collective} cannot be tuned, since its ranks do not share a size"))
        } else if !algorithm.serves(collective) {
            Some(format!("the algorithm {algorithm} does not serve {collective}"))
        } else {
            (min_bytes > max_bytes)
                .then(|| format!("min_bytes is {min_bytes}, and max_bytes only {max_bytes}"))
        }
    }
}
