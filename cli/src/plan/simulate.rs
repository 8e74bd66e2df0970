//! `anyccl plan simulate`.

use std::fmt;

use anyccl::Keyword;
use anyccl_plan::{Algorithm, Collective, DecisionTable, LinkClass, Policy, Shape, Simulation};
use serde::Serialize;

use super::cluster::Cluster;
use crate::failure::{Failure, Result};
use crate::output::{self, counted};
use crate::sizes::Sizes;

#[derive(clap::Args)]
pub struct Args {
    /// The collective, as in all_reduce or all_gather_v
    #[arg(default_value = "all_reduce", value_parser = Collective::parse)]
    collective: Collective,
    #[command(flatten)]
    sizes: Sizes,
    /// The root, if the collective has one
    #[arg(short = 'r', long, value_name = "RANK", default_value_t = 0)]
    root: u32,
    /// An algorithm; auto for the library's choice; or all, to compare them
    #[arg(long, default_value = "auto", value_parser = wish)]
    algo: Wish,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cluster: Cluster,
}

#[derive(Clone, Copy)]
enum Wish {
    Auto,
    All,
    One(Algorithm),
}

fn wish(word: &str) -> std::result::Result<Wish, String> {
    match word.trim().to_ascii_lowercase().as_str() {
        "auto" => Ok(Wish::Auto),
        "all" => Ok(Wish::All),
        _ => Algorithm::parse(word).map(Wish::One).map_err(|error| format!("{error}, auto, all")),
    }
}

pub fn main(args: &Args) -> Result<()> {
    let Args { collective, root, cluster, .. } = args;
    let (topology, model) = (&cluster.topology, cluster.model());
    let root = if collective.has_root() { *root } else { 0 };
    let shape = Shape { collective: *collective, ranks: topology.ranks(), root };
    let serving = algorithms_for(shape, args.algo)?;
    let sizes = if *collective == Collective::Barrier { vec![0] } else { args.sizes.list()? };
    let table = DecisionTable::new(topology, &cluster.assumed_model(), Policy::default());
    let choice = |size| table.choose(*collective, size, None);

    let mut results = Vec::new();
    for algorithm in serving {
        let is_wanted =
            |&size: &usize| !matches!(args.algo, Wish::Auto) || choice(size) == algorithm;
        let sizes: Vec<_> = sizes.iter().copied().filter(is_wanted).collect();
        if sizes.is_empty() {
            continue;
        }
        let simulation = match Simulation::new(topology, model, algorithm, shape) {
            Ok(simulation) => simulation,
            Err(error) => {
                let failure = Failure::bad_input(format!("cannot simulate {algorithm}: {error}"));
                let Wish::All = args.algo else { return Err(failure) };
                failure.report();
                continue;
            }
        };
        let row = |size| Row::new(&simulation, size, algorithm, choice(size) == algorithm);
        results.extend(sizes.into_iter().map(row));
    }
    results.sort_by(|a, b| a.size.cmp(&b.size).then(a.time_us.total_cmp(&b.time_us)));
    let report = Report {
        version: anyccl::VERSION,
        collective: collective.name(),
        ranks: shape.ranks as usize,
        host_count: topology.hosts().len(),
        results,
    };
    if args.json { output::print_json(&report) } else { output::print(&report.to_string()) }
}

/// Those that `wish` could come to. An error if the call is not one that they can make.
fn algorithms_for(Shape { collective, ranks, root }: Shape, wish: Wish) -> Result<Vec<Algorithm>> {
    let serving: Vec<_> =
        Algorithm::ALL.iter().copied().filter(|it| it.serves(collective)).collect();
    let problem = match wish {
        _ if serving.is_empty() => {
            format!("{collective} is not a collective, and has no algorithm")
        }
        _ if root >= ranks => {
            format!("root {root} is out of range for {}", counted(ranks as usize, "rank"))
        }
        Wish::Auto | Wish::All => return Ok(serving),
        Wish::One(algorithm) if serving.contains(&algorithm) => return Ok(vec![algorithm]),
        Wish::One(algorithm) => {
            let names = serving.iter().map(|it| it.name()).collect::<Vec<_>>().join(", ");
            format!("algorithm {algorithm} does not serve {collective}; expected one of {names}")
        }
    };
    Err(Failure::bad_input(problem))
}

#[derive(Serialize)]
struct Report {
    version: &'static str,
    collective: &'static str,
    ranks: usize,
    host_count: usize,
    results: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    size: usize,
    algorithm: &'static str,
    /// Whether it is the library's choice.
    chosen: bool,
    time_us: f64,
    device_bytes: u128,
    memory_bytes: u128,
    network_bytes: u128,
    busiest_host_bytes: u128,
    most_links: usize,
}

impl Row {
    fn new(simulation: &Simulation, size: usize, algorithm: Algorithm, chosen: bool) -> Self {
        let prediction = simulation.predict(size);
        Self {
            size,
            algorithm: algorithm.name(),
            chosen,
            time_us: prediction.seconds * 1e6,
            device_bytes: prediction.bytes(LinkClass::Device),
            memory_bytes: prediction.bytes(LinkClass::Memory),
            network_bytes: prediction.bytes(LinkClass::Network),
            busiest_host_bytes: prediction.busiest_host_bytes,
            most_links: simulation.most_links(),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (ranks, hosts) = (counted(self.ranks, "rank"), counted(self.host_count, "host"));
        writeln!(
            f,
            "Predicted for {} among {ranks} on {hosts}; * is the default\n",
            self.collective
        )?;
        let mut line = |cells: [&str; 7], algorithm: &str| {
            cells.iter().try_for_each(|cell| write!(f, "{cell:>12}"))?;
            writeln!(f, "  {algorithm}")
        };
        line(
            ["size", "time (us)", "device", "memory", "network", "busiest", "links"],
            "algorithm",
        )?;
        self.results.iter().try_for_each(|row| {
            let [size, device, memory, network, busiest] = [
                row.size as u128,
                row.device_bytes,
                row.memory_bytes,
                row.network_bytes,
                row.busiest_host_bytes,
            ]
            .map(output::bytes);
            let (time, links) = (format!("{:.1}", row.time_us), row.most_links.to_string());
            let algorithm = format!("{}{}", row.algorithm, if row.chosen { " *" } else { "" });
            line([&size, &time, &device, &memory, &network, &busiest, &links], &algorithm)
        })
    }
}
