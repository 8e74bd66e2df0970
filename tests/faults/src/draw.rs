//! From a seed to a scenario.

use std::time::Duration;

use fastrand::Rng;

use crate::scenario::{
    Afterwards, BootstrapKind, Cut, Fault, Lie, Pause, Phase, Scenario, Setting, Strike, Wire,
};
use crate::step::{AlgorithmChoice, Mode, Operation, ScenarioStep, other_than, pick};

/// Longer than a run's deadline, so that a fault which only the timeout finds counts as a hang.
pub const NO_TIMEOUT: Duration = Duration::from_secs(600);
/// A slow victim pauses for a quarter of the timeout before each of this many calls.
const SLOW_STEPS: usize = 6;
const MANY_RANKS: usize = 64;
/// With these, healthy ranks must still get a turn on a core within every timeout.
const MANY_RANKS_TIMEOUTS: u32 = 3;

/// `short` is the timeout where one must pass. Without `gpus` the scenario is the same, but every
/// rank has the host backend.
pub fn draw(seed: u64, gpus: bool, short: Duration) -> Scenario {
    let rng = &mut Rng::with_seed(seed);
    let phases = [
        (3, Phase::Startup),
        (9, Phase::Transfer),
        (2, Phase::Split),
        (2, Phase::Subgroup),
        (4, Phase::Shrink),
        (2, Phase::Teardown),
    ];
    // By number and not by chance, so that a short soak has one of each.
    let is_loaded = seed % 200 == 7;
    let phase = match seed % 25 {
        _ if is_loaded => Phase::Shrink,
        3 | 13 | 23 => {
            use Afterwards::*;
            Phase::Nested(pick(rng, &[Stay, Exit, Quit, Shrink]))
        }
        9 => Phase::Cut([Cut::Drop, Cut::Reset, Cut::Reject][seed as usize / 25 % 3]),
        _ => weighted(rng, &phases),
    };
    let size = match phase {
        _ if is_loaded => MANY_RANKS,
        Phase::Nested(_) => 8,
        Phase::Subgroup | Phase::Shrink => rng.usize(3..=8),
        _ => rng.usize(2..=8),
    };
    let kinds: [(u32, &[&str]); 5] = [
        (15, &["host"]),
        (1, &["cuda"]),
        (1, &["rocm"]),
        (1, &["xpu"]),
        (2, &["cuda", "rocm", "xpu", "host"]),
    ];
    let kinds = weighted(rng, &kinds);
    let gpus = gpus && !is_loaded;
    let backend = |rank: usize| if gpus { kinds[rank % kinds.len()] } else { "host" }.to_owned();

    let mut arena: Vec<_> = (0..size).collect();
    if phase == Phase::Subgroup {
        rng.shuffle(&mut arena);
        arena.truncate(rng.usize(2..size));
    }
    let place = if rng.u8(..4) == 0 { 0 } else { rng.usize(..arena.len()) };
    let (victim, fault) = match is_loaded {
        true => (arena[place], [Fault::Absent, Fault::Stop, Fault::Kill][seed as usize / 200 % 3]),
        false => (arena[place], fault(rng, phase)),
    };
    let maker = if rng.bool() { victim } else { rng.usize(..size) };
    let count = rng.usize(2..8);
    let step = |_| match phase {
        _ if is_loaded => ScenarioStep::all_reduce(rng.usize(1..1000), rng.u32(..)),
        Phase::Nested(_) => ScenarioStep::draw(rng, 2),
        _ => ScenarioStep::draw(rng, arena.len()),
    };
    let steps: Vec<_> = (0..count).map(step).collect();
    let mut scenario = Scenario {
        seed,
        backends: (0..size).map(backend).collect(),
        wire: weighted(rng, &[(2, Wire::Shm), (2, Wire::Tcp), (1, Wire::Both)]),
        bootstrap: pick(
            rng,
            &[BootstrapKind::File, BootstrapKind::Address, BootstrapKind::Id { maker }],
        ),
        timeout: NO_TIMEOUT,
        phase,
        strike: Strike { victim, fault, delay: delay(rng) },
        second: None,
        at: rng.usize(..steps.len()),
        idle: fault == Fault::Kill && phase == Phase::Transfer && rng.u8(..3) == 0,
        arena,
        steps,
        lie: None,
        partner: None,
        pauses: Vec::new(),
        far: Vec::new(),
        is_loaded,
    };
    if fault == Fault::Cut {
        let mut ranks = scenario.arena.clone();
        rng.shuffle(&mut ranks);
        scenario.far = ranks.split_off(rng.usize(1..size));
        (scenario.bootstrap, scenario.wire) =
            (BootstrapKind::File, pick(rng, &[Wire::Tcp, Wire::Both]));
    }

    match fault {
        Fault::Call(lie) => mislead(rng, &mut scenario, lie, place),
        Fault::Slow => {
            let mode = pick(rng, &[Mode::Blocking, Mode::Stream]);
            let step = |_| ScenarioStep {
                mode,
                ..ScenarioStep::all_reduce(rng.usize(1..1000), rng.u32(..))
            };
            (scenario.steps, scenario.at) = ((0..SLOW_STEPS).map(step).collect(), 0);
        }
        Fault::LastSend | Fault::LastSendAndQuit => {
            let operation = Operation::Message { to: other_than(rng, victim, size) };
            scenario.steps.push(ScenarioStep {
                operation,
                root: victim,
                ..ScenarioStep::draw(rng, size)
            });
        }
        _ => {}
    }
    if phase == Phase::Shrink && !is_loaded && rng.u8(..4) > 0 {
        let faults = [(8, Fault::Kill), (2, Fault::Exit), (1, Fault::Stop), (1, Fault::Absent)];
        // The lowest survivor is the likeliest to have a part of its own in shrinking.
        let lowest = usize::from(victim == 0);
        let victim = if rng.bool() { lowest } else { other_than(rng, victim, size) };
        scenario.second = Some(Strike { victim, fault: weighted(rng, &faults), delay: delay(rng) });
    }
    let needs_timeout = |strike: Strike| match strike.fault {
        Fault::Stop | Fault::Absent | Fault::Slow | Fault::Cut => true,
        Fault::Call(Lie::BothReceive) => true,
        // A rank that leaves during start-up may come back.
        Fault::Kill | Fault::Exit => phase == Phase::Startup,
        _ => false,
    };
    if scenario.strikes().any(needs_timeout) {
        scenario.timeout = if is_loaded { short * MANY_RANKS_TIMEOUTS } else { short };
    }
    if phase != Phase::Startup && (is_loaded || rng.u8(..4) == 0) {
        scenario.pauses = pauses(rng, &scenario, short);
    }
    scenario
}

/// They fall on the time at which the fault is found, which is at once or at the timeout.
fn pauses(rng: &mut Rng, scenario: &Scenario, short: Duration) -> Vec<Pause> {
    let is_healthy = |&rank: &usize| scenario.strikes().all(|strike| strike.victim != rank);
    let mut healthy: Vec<_> = (0..scenario.size()).filter(is_healthy).collect();
    // The lowest leads, so it stays first half of the time.
    let first = usize::from(rng.bool());
    rng.shuffle(&mut healthy[first..]);
    healthy.truncate(rng.usize(1..=1 + scenario.size() / 4));
    let pause = |rank| {
        let length = short.mul_f64(0.1 + 0.4 * rng.f64());
        let found = if scenario.timeout == NO_TIMEOUT { Duration::ZERO } else { scenario.timeout };
        Pause { rank, after: found.saturating_sub(length.mul_f64(rng.f64())), length }
    };
    healthy.into_iter().map(pause).collect()
}

fn fault(rng: &mut Rng, phase: Phase) -> Fault {
    use Fault::{Abort, Absent, Call, Destroy, Exit, Kill, LastSend, LastSendAndQuit, Slow, Stop};
    let lies = [
        Lie::Operation,
        Lie::Count,
        Lie::Type,
        Lie::Operator,
        Lie::Root,
        Lie::Algorithm,
        Lie::Parts,
        Lie::AllWait,
        Lie::AllSend,
        Lie::PairPart,
        Lie::MessageCount,
        Lie::BothReceive,
    ];
    let settings = [
        Setting::Deterministic,
        Setting::Algorithm,
        Setting::Slice,
        Setting::Transport,
        Setting::Size,
    ];
    let (lie, setting) = (Call(pick(rng, &lies)), Fault::Setting(pick(rng, &settings)));
    let anywhere = [(6, Kill), (2, Exit), (1, Stop)];
    let here: &[_] = match phase {
        Phase::Startup => &[(2, Absent), (1, Stop), (7, setting)],
        Phase::Transfer => {
            &[(1, Destroy), (2, Abort), (2, Absent), (1, Stop), (14, lie), (1, Slow)]
        }
        Phase::Split => &[(1, Destroy), (2, Abort), (1, Absent)],
        Phase::Subgroup => &[(1, Destroy), (2, Abort), (1, Absent), (5, lie)],
        Phase::Shrink => &[(6, Kill), (1, Destroy), (1, Absent)],
        Phase::Nested(_) => &[(2, Absent), (1, Stop)],
        Phase::Cut(_) => return Fault::Cut,
        Phase::Teardown => &[(2, Abort), (4, LastSend), (4, LastSendAndQuit)],
    };
    weighted(rng, &[&anywhere, here].concat())
}

/// Sets the step that the others make, and the victim's. `place` is its rank in the arena.
fn mislead(rng: &mut Rng, scenario: &mut Scenario, lie: Lie, place: usize) {
    use Operation::*;
    let size = scenario.arena.len();
    let other = other_than(rng, place, size);
    let mut step = scenario.steps[scenario.at];
    let even = [AllReduce, Reduce, Broadcast, AllGather, ReduceScatter, Gather, Scatter, AllToAll];
    step.operation = match lie {
        Lie::Operation | Lie::Count | Lie::Type => pick(rng, &even),
        Lie::Operator => pick(rng, &[AllReduce, Reduce, ReduceScatter]),
        Lie::Root => pick(rng, &[Reduce, Broadcast, Gather, Scatter]),
        Lie::Algorithm => pick(rng, &even[..5]),
        Lie::Parts => AllGatherV,
        Lie::PairPart => AllToAllV,
        Lie::AllWait => Broadcast,
        Lie::AllSend => Gather,
        Lie::MessageCount | Lie::BothReceive => Message { to: other },
    };
    match lie {
        Lie::Algorithm => {
            step.algorithm = pick(rng, &[AlgorithmChoice::Direct, AlgorithmChoice::Ring])
        }
        Lie::AllWait | Lie::MessageCount | Lie::BothReceive => step.root = place,
        Lie::AllSend => {
            (step.root, step.algorithm, step.count) = (place, AlgorithmChoice::Direct, 4)
        }
        // Only raw calls can give another type for the same buffers.
        Lie::Type if step.mode == Mode::Started => step.mode = Mode::Blocking,
        _ => {}
    }
    // With other data, any result that takes from the victim's call shows as wrong.
    let odd = ScenarioStep { salt: !step.salt, ..step };
    scenario.lie = Some(match lie {
        Lie::Operation => {
            let others: Vec<_> = even.into_iter().filter(|&one| one != step.operation).collect();
            ScenarioStep { operation: pick(rng, &others), ..odd }
        }
        Lie::Count | Lie::MessageCount => {
            ScenarioStep { count: step.count + pick(rng, &[1, step.count, 40_000]), ..odd }
        }
        Lie::Type => ScenarioStep { unsigned: true, ..odd },
        Lie::Operator => ScenarioStep { max: !step.max, ..odd },
        Lie::Root => ScenarioStep { root: other_than(rng, step.root, size), ..odd },
        Lie::Algorithm if step.algorithm == AlgorithmChoice::Ring => {
            ScenarioStep { algorithm: AlgorithmChoice::Direct, ..odd }
        }
        Lie::Algorithm => ScenarioStep { algorithm: AlgorithmChoice::Ring, ..odd },
        Lie::Parts => ScenarioStep { longer: Some((rng.usize(..size), 0)), ..odd },
        // Its other parts are as agreed, and good data.
        Lie::PairPart => ScenarioStep { longer: Some((place, other)), ..step },
        Lie::AllWait | Lie::AllSend => ScenarioStep { root: other, ..odd },
        Lie::BothReceive => ScenarioStep { operation: Message { to: place }, root: other, ..odd },
    });
    scenario.steps[scenario.at] = step;
    scenario.idle = lie == Lie::AllSend;
    if size == 2 || matches!(lie, Lie::PairPart | Lie::MessageCount | Lie::BothReceive) {
        scenario.partner = Some(scenario.arena[other]);
    }
}

/// None, or up to 16 ms, with short ones as likely as long ones.
fn delay(rng: &mut Rng) -> Duration {
    let most = 1 << rng.u32(5..15);
    Duration::from_micros(if rng.u8(..5) == 0 { 0 } else { rng.u64(most / 2..most) })
}

fn weighted<T: Copy>(rng: &mut Rng, choices: &[(u32, T)]) -> T {
    let repeat = |&(weight, choice): &(u32, T)| (0..weight).map(move |_| choice);
    pick(rng, &choices.iter().flat_map(repeat).collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_gives_one_scenario_with_or_without_gpus() {
        for seed in 0..2000 {
            let [with, without] = [true, false].map(|gpus| draw(seed, gpus, Duration::ZERO));
            assert_eq!(without.devices(), "host");
            assert_eq!(Scenario { backends: without.backends.clone(), ..with }, without);
            assert_ne!(without.lie, Some(without.steps[without.at]));
        }
    }
}
