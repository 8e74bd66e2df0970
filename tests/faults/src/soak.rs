//! Running many faults, and summing them up.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::{Mutex, RwLock};
use std::time::{Duration, Instant};
use std::{io, thread};

use crate::draw::draw;
use crate::event::Event;
use crate::judge::judge;
use crate::network::Network;
use crate::scenario::{Phase, Scenario, Wire};
use crate::supervisor::{self, Record};

/// Runs and judges the faults of consecutive seeds.
#[derive(clap::Args)]
pub struct Soak {
    /// How many.
    #[arg(default_value_t = 60)]
    count: u32,
    /// The first one's seed.
    #[arg(default_value_t = 0)]
    first_seed: u32,
    /// Gives some of them GPU ranks. It needs every vendor's devices, or ci/emulate.
    #[arg(long)]
    gpus: bool,
    /// Runs all of them over libfabric.
    #[arg(long)]
    ofi: bool,
    /// How many run at a time.
    #[arg(long, default_value_t = 6, value_parser = clap::value_parser!(u8).range(1..))]
    jobs: u8,
    /// The library's timeout in seconds, where a fault needs it to pass.
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..))]
    timeout: u16,
    /// The seconds after which a run counts as a hang.
    #[arg(long, default_value_t = 30)]
    deadline: u16,
    /// Runs only those whose description has this text, such as Shrink or Stop.
    #[arg(long, default_value = "")]
    only: String,
    /// Shows the runs that pass too.
    #[arg(long)]
    verbose: bool,
}

impl Soak {
    /// Says whether all passed.
    pub fn run(&self) -> io::Result<bool> {
        let start = Instant::now();
        let refusal = Network::new().err();
        if let Some(refusal) = &refusal {
            println!("SKIPPED: cuts need the right to make network namespaces: {refusal}");
        }
        let scenarios = (0..u64::from(self.count))
            .map(|index| index + u64::from(self.first_seed))
            .map(|seed| draw(seed, self.gpus, Duration::from_secs(self.timeout.into())))
            .map(|drawn| if self.ofi { Scenario { wire: Wire::Ofi, ..drawn } } else { drawn })
            .filter(|scenario| refusal.is_none() || !matches!(scenario.phase, Phase::Cut(_)))
            .filter(|scenario| scenario.to_string().contains(&self.only));
        let queue = Mutex::new(scenarios);
        let next = || queue.lock().expect("drawing does not panic").next();
        // A run that loads the machine has it to itself.
        let machine = RwLock::new(());
        let try_one = |one: Scenario| {
            let _alone = one.is_loaded.then(|| machine.write());
            let _shared = (!one.is_loaded).then(|| machine.read());
            self.try_one(&one).map(|ok| (one, ok))
        };
        let work = || -> io::Result<Vec<_>> { std::iter::from_fn(next).map(try_one).collect() };
        let results: io::Result<Vec<_>> = thread::scope(|threads| {
            let workers: Vec<_> = (0..self.jobs).map(|_| threads.spawn(work)).collect();
            workers.into_iter().map(|worker| worker.join().expect("no worker panics")).collect()
        });
        let results = results?.concat();
        if results.is_empty() {
            return Err(io::Error::other("no fault was chosen"));
        }

        tabulate("phase", &results, |one| format!("{:?}", one.phase));
        tabulate("healthy ranks", &results, |one| match (one.is_loaded, one.pauses.len()) {
            (true, _) => format!("{}, under load", one.size()),
            (_, 0) => "running".into(),
            _ => "paused".into(),
        });
        tabulate("kind", &results, |one| format!("{:?}", one.strike.fault));
        tabulate("transport", &results, |one| format!("{} {:?}", one.devices(), one.wire));
        let mut failed: Vec<_> =
            results.iter().filter(|run| !run.1).map(|run| run.0.seed).collect();
        failed.sort_unstable();
        let seconds = start.elapsed().as_secs();
        println!("{} faults in {seconds} s, {} failed {failed:?}", results.len(), failed.len());
        Ok(failed.is_empty())
    }

    fn try_one(&self, scenario: &Scenario) -> io::Result<bool> {
        let records = supervisor::run(scenario, Duration::from_secs(self.deadline.into()))?;
        Ok(review(scenario, &records, self.verbose))
    }
}

/// Says whether a run passed, and prints its story if it did not, or if `verbose`.
pub fn review(scenario: &Scenario, records: &[Record], verbose: bool) -> bool {
    let offences = judge(scenario, records);
    if offences.is_empty() && !verbose {
        return true;
    }
    let mut story = format!("{} {scenario}\n", if offences.is_empty() { "ok" } else { "FAILED" });
    let struck = records[scenario.strike.victim].time_of(|event| *event == Event::Struck);
    for (rank, Record { events, exit, stderr }) in records.iter().enumerate() {
        let mut line = |text: String| writeln!(story, "  [{rank}] {text}").expect("it is a string");
        for (offence, _) in offences.iter().filter(|found| found.1 == rank) {
            line(format!("** {offence:?}"));
        }
        for (time, event) in events.iter().filter(|(_, event)| *event != Event::Ended) {
            let since = time.as_secs_f64() - struck.unwrap_or(*time).as_secs_f64();
            line(match event {
                Event::Failed(it) => {
                    format!("{since:+.3}s {:?}, {:?}: {}", it.stage, it.kind, it.message)
                }
                event => format!("{since:+.3}s {event:?}"),
            });
        }
        exit.iter().filter(|exit| !exit.success()).for_each(|exit| line(exit.to_string()));
        stderr.lines().for_each(|text| line(format!("| {text}")));
    }
    println!("{story}");
    offences.is_empty()
}

fn tabulate(title: &str, results: &[(Scenario, bool)], row_of: fn(&Scenario) -> String) {
    let mut rows = BTreeMap::<_, (usize, usize)>::new();
    for (scenario, passed) in results {
        let (runs, failed) = rows.entry(row_of(scenario)).or_default();
        *runs += 1;
        *failed += usize::from(!passed);
    }
    println!("{title:<24}{:>6}{:>8}", "runs", "failed");
    for (row, (runs, failed)) in rows {
        println!("  {row:<22}{runs:>6}{failed:>8}");
    }
    println!();
}
