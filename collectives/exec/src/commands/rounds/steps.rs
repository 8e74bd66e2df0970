//! From a call's rounds to the commands of its stream.

use anyccl_hal::{MemoryKind, Result, RoundStep};
use anyccl_kernels::{MOST_UNSTAGED_ITEMS, RoundTable, Verdict};
use anyccl_transport::{RING_DEPTH, Ring};

use super::split::Round;
use crate::Resources;
use crate::commands::list::Messages;
use crate::commands::work::Operation;
use crate::device::{Arena, required};
use crate::device_queue::Port;
use crate::stream::GateWords;

const CONSUMED: u64 = Ring::OFFSETS[0] as u64;
const POISONED: u64 = Ring::OFFSETS[1] as u64;

/// What a call uses besides its links.
pub struct Words<'a> {
    pub gate: &'a GateWords,
    /// The device's address for the word with which the CPU fails every verdict.
    pub halt: u64,
    /// See [`Verdict::state`].
    pub state: u64,
}

/// A message, as the device finds it.
struct Slot {
    ring: u64,
    header: u64,
    stamp: u32,
    /// The first words of its header: the stamp with the length, and then the fingerprint.
    words: [u64; 4],
}

impl Slot {
    fn new(resources: &Resources, port: &Port, count: u32, of: &Messages) -> Result<Self> {
        let (ring, stamp) = (required(resources.map_ring(&port.ring)?)?, count.wrapping_add(1));
        let header = ring + port.ring.header_offset(count as usize % RING_DEPTH) as u64;
        let [a, b, c] = bytemuck::cast(of.fingerprint);
        Ok(Self { ring, header, stamp, words: [u64::from(stamp) | (of.len as u64) << 32, a, b, c] })
    }

    fn words(&self) -> impl Iterator<Item = [u64; 2]> {
        (self.header..).step_by(8).zip(self.words).map(Into::into)
    }
}

/// A state that `is_new` is cleared first.
pub fn encode(
    rounds: &[Round<'_>],
    resources: &Resources,
    Words { gate, halt, state }: Words<'_>,
    is_new: bool,
) -> Result<Vec<RoundStep>> {
    let write = |word: *mut u32| RoundStep::Write(word as u64, gate.value.into());
    let (mut steps, mut releases) = (Vec::new(), Vec::new());
    if is_new {
        let mut table = RoundTable::default();
        table.stores.push([state, 0]);
        steps.extend([RoundStep::Launch(table.finish()), write(gate.reached())]);
    }
    for (nth, round) in rounds.iter().enumerate() {
        let (mut table, mut incoming, mut outgoing) = (RoundTable::default(), vec![], vec![]);
        for command in round {
            let messages @ Messages { receives, sends, .. } = &command.takes;
            for (slots, side) in [(&mut incoming, receives), (&mut outgoing, sends)] {
                for (port, count) in side {
                    slots.push(Slot::new(resources, port, *count, messages)?);
                }
            }
            for work in &command.device {
                let reduction = match work.operation {
                    Operation::Copy => None,
                    Operation::Fold(reduction) => Some(reduction),
                    Operation::Quantize(_) => unreachable!("such a call is not split into rounds"),
                };
                table.add(reduction, &work.sources, &work.destinations, work.bytes);
            }
        }
        // The CPU must know that the call has begun before the stream can wait in it.
        match (steps.is_empty(), incoming.is_empty()) {
            (true, true) => table.stores.push([gate.reached() as u64, gate.value.into()]),
            (true, false) => steps.push(write(gate.reached())),
            (false, _) => {}
        }
        table.stores.extend(outgoing.iter().flat_map(|slot| slot.words().skip(1)));
        releases.extend(incoming.iter().map(|slot| [slot.ring + CONSUMED, slot.stamp.into()]));

        let is_last = nth + 1 == rounds.len();
        // The stream publishes whatever the verdict, so a failure poisons the rings first.
        table.verdict = (is_last || !releases.is_empty()).then(|| Verdict {
            state,
            checks: incoming.iter().flat_map(Slot::words).collect(),
            flags: incoming.iter().map(|slot| slot.ring + POISONED).chain([halt]).collect(),
            on_success: match is_last {
                true => [&releases[..], &[[gate.released() as u64, gate.value.into()]]].concat(),
                false => Vec::new(),
            },
            on_failure: outgoing.iter().map(|slot| [slot.ring + POISONED, 1]).collect(),
        });
        steps.extend(incoming.iter().map(|slot| RoundStep::Wait(slot.header, slot.stamp)));
        steps.push(RoundStep::Launch(table.finish()));
        steps.extend(outgoing.iter().map(|slot| RoundStep::Write(slot.header, slot.words[0])));
        steps.extend((outgoing.is_empty() && !is_last).then(|| write(gate.reached())));
    }
    steps.extend([write(gate.ended()), RoundStep::Wait(gate.released() as u64, gate.value)]);
    Ok(steps)
}

/// Finds device memory for the tables of the large launches. It is the queue's, whose calls use it in turn.
pub fn stage(steps: &mut [RoundStep], memory: &mut Arena, resources: &Resources) -> Result<()> {
    memory.reset();
    for step in steps {
        if let RoundStep::Launch(launch) = step
            && launch.items > MOST_UNSTAGED_ITEMS
        {
            let allocate = |bytes| resources.allocate(bytes, MemoryKind::Device);
            launch.staging = Some(memory.take(size_of_val(&launch.table[..]), allocate)? as u64);
        }
    }
    Ok(())
}
