//! Putting a call's failure into words that read the same on every rank.

use std::collections::BTreeSet;
use std::fmt;

use anyccl_control::{Evidence, Failure, FailureKind, Reporter, Suspicion};
use anyccl_hal::{DataType, Keyword};
use anyccl_plan::{Algorithm, Collective};
use anyccl_transport::Fingerprint;

use crate::call::ReduceOp;
use crate::context::device_failure;
use crate::log::{self, Level};
use crate::select::{HANDED_OVER, MOST_PLANS};
use crate::{Error, Fault, RankContext};

/// One of a rank's calls.
#[derive(Clone, Copy)]
pub struct CallId {
    /// Its operation.
    pub collective: Collective,
    /// Its place in its queue, from 1.
    pub number: u64,
}

impl fmt::Display for CallId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "call {} ({})", self.number, self.collective)
    }
}

type Header = (Fingerprint, usize);

impl CallId {
    /// Fails the communicator for what this call has found, and gives the first cause.
    #[cold]
    pub fn fail(self, context: &RankContext, fault: &Fault) -> Error {
        context.fail(self.suspicion(context, fault))
    }

    #[cold]
    pub(crate) fn suspicion(self, context: &RankContext, fault: &Fault) -> Suspicion {
        match *fault {
            Fault::Link(peer, ref error) => Failure::of_loss(peer, error.clone(), self).into(),
            Fault::Mismatch { peer, ref ours, ref theirs } => {
                self.mismatch([context.rank as u32, peer], ours, theirs)
            }
            Fault::Unanswered(peer) => {
                let timeout = context.endpoint.timeout();
                let problem = format!(
                    "rank {peer} does not answer: stopped, or cut off; {self} has waited for {timeout:?}"
                );
                FailureKind::Timeout.because(problem).blaming([peer]).into()
            }
            Fault::Device(ref error) => device_failure(self, error).into(),
        }
    }

    fn mismatch(self, [rank, peer]: [u32; 2], ours: &Header, theirs: &Header) -> Suspicion {
        let of_message = |(fingerprint, len): &Header| {
            let number = ("call number", fingerprint.sequence.to_string());
            [number]
                .into_iter()
                // Another tag means another message, whatever else differs.
                .chain(
                    self.collective
                        .is_point_to_point()
                        .then(|| ("tag", fingerprint.root.to_string())),
                )
                .chain(fields(fingerprint))
                .chain([("message length", len.to_string())])
        };
        let mut pairs = of_message(ours).zip(of_message(theirs));
        let ((field, own), (_, other)) = pairs.find(|(a, b)| a != b).unwrap_or_default();
        let failure = FailureKind::Mismatch.because(format!(
            "rank {peer} disagrees with rank {rank} in {self}: \
             the {field} is {other} on rank {peer}, but {own} on rank {rank}"
        ));
        let evidence = Evidence { peer, ours: ours.0, theirs: theirs.0 };
        Suspicion {
            failure: failure.blaming(BTreeSet::from([rank, peer])),
            evidence: Some(evidence).filter(|_| !self.collective.is_point_to_point()),
        }
    }
}

/// How the control plane speaks of calls. `window_call` describes those that have no queue.
pub fn reporter(window_call: fn(&Fingerprint) -> String) -> Reporter {
    Reporter {
        fields,
        needs_every_rank: |call| {
            Collective::ALL.get(usize::from(call.operation)).is_some_and(|it| !it.has_root())
        },
        window_call,
        show: |report| log::emit(Level::Error, format_args!("{report}")),
        warn: |news| log::emit(Level::Warn, format_args!("{news}")),
    }
}

/// Causes come before their effects: a different count may lead to a different algorithm.
fn fields(fingerprint: &Fingerprint) -> Vec<(&'static str, String)> {
    let or_number =
        |name: Option<&str>, code: u8| name.map_or_else(|| format!("#{code}"), String::from);
    fn name<K: Keyword>(code: u8) -> Option<&'static str> {
        K::ALL.get(usize::from(code)).map(|keyword| keyword.name())
    }
    let &Fingerprint { count, parts, root, operation, data_type, operator, algorithm, .. } =
        fingerprint;
    let collective = Collective::ALL.get(usize::from(operation));
    let is_uneven = collective.is_some_and(|it| it.is_uneven());
    vec![
        ("operation", or_number(name::<Collective>(operation), operation)),
        ("data type", or_number(name::<DataType>(data_type), data_type)),
        ("count", count.to_string()),
        ("operator", or_number(ReduceOp::NAMES.get(usize::from(operator)).copied(), operator)),
        (if collective == Some(&Collective::Send) { "tag" } else { "root" }, root.to_string()),
        (
            if is_uneven { "digest of the uneven split" } else { "digest of earlier calls" },
            format!("{parts:08x}"),
        ),
        (
            "algorithm",
            match usize::from(algorithm).checked_sub(MOST_PLANS) {
                Some(position) => format!("plan {}", position + 1),
                None if algorithm == HANDED_OVER => "the vendor's library".into(),
                None => or_number(name::<Algorithm>(algorithm), algorithm),
            },
        ),
    ]
}
