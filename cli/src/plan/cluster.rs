//! A cluster, as the flags describe it.

use std::time::Duration;

use anyccl::Keyword;
use anyccl::hal::Interconnect;
use anyccl_plan::{LinkModel, MAX_RANKS, Model, Seat, Topology};
use anyccl_transport::SlotSize;

use crate::sizes::size;

type Parsed<T> = Result<T, String>;

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct Cluster {
    /// The hosts, as in 4x8 (four with 8 CPU ranks), 3,1,2 or 2x4:cuda+2:xpu
    #[arg(long = "hosts", value_name = "HOSTS", value_parser = topology)]
    pub topology: Topology,
    /// Each NIC, as BANDWIDTH[,LATENCY[,OVERHEAD]] [default: 10Gbit,20us,4us]
    #[arg(long, value_name = "SPEED", value_parser = speed)]
    network: Option<Speed>,
    /// Shared memory [default: 10GB,200ns,50ns]
    #[arg(long = "memory-link", value_name = "SPEED", value_parser = speed)]
    memory: Option<Speed>,
    /// Links between the devices of one vendor and host [default: 25GB,5us,2us]
    #[arg(long = "device-link", value_name = "SPEED", value_parser = speed)]
    device: Option<Speed>,
    /// What `anyccl info` reports of the GPUs, as switch, mesh or bus and a bandwidth: switch,450GB
    #[arg(long, value_name = "LINKS", value_parser = peer_links)]
    peer_links: Option<(Interconnect, u64)>,
    /// What `anyccl info` reports of each host's NICs, as a count and the bandwidth of one: 8,400Gbit
    #[arg(long, value_name = "NICS", value_parser = nics)]
    nics: Option<(u32, u64)>,
    /// The most that one message carries [default: 128K, or 2M with any device]
    #[arg(long, value_name = "SIZE", value_parser = slice)]
    slice_bytes: Option<SlotSize>,
}

impl Cluster {
    /// What the library takes the speeds to be, since it measures none.
    pub fn assumed_model(&self) -> Model {
        let usual = SlotSize::usual(self.topology.has_devices());
        let model =
            Model { slot_bytes: self.slice_bytes.unwrap_or(usual).bytes(), ..Model::default() };
        let model = self.nics.map_or(model, |(nics, speed)| model.with_nics(nics, speed));
        self.peer_links.map_or(model, |(wiring, speed)| model.with_peer_links(wiring, speed))
    }

    pub fn model(&self) -> Model {
        let assumed = self.assumed_model();
        let link = |given: Option<Speed>, usual: LinkModel| {
            given.map_or(usual, |given| LinkModel {
                bytes_per_second: given.bytes_per_second,
                latency: given.latency.unwrap_or(usual.latency),
                overhead: given.overhead.unwrap_or(usual.overhead),
            })
        };
        Model {
            network: link(self.network, assumed.network),
            memory: link(self.memory, assumed.memory),
            device: link(self.device, assumed.device),
            ..assumed
        }
    }
}

/// Ranks are numbered in the order in which they are written.
fn topology(text: &str) -> Parsed<Topology> {
    let count = |text: &str| {
        text.trim().parse::<u32>().ok().filter(|&count| count > 0).ok_or_else(|| {
            format!("{text:?} is not a count; expected hosts such as 4x8, 3,1,2 or 2x4:cuda+2:xpu")
        })
    };
    let text = text.to_ascii_lowercase();
    let (mut seats, mut hosts) = (Vec::new(), 0..);
    for group in text.split(',') {
        let (copies, islands) = match group.split_once('x') {
            Some((copies, islands)) if !copies.contains(':') => (count(copies)?, islands),
            _ => (1, group),
        };
        for host in hosts.by_ref().take(copies as usize) {
            for island in islands.split('+') {
                let (ranks, backend) = island.split_once(':').unwrap_or((island, "host"));
                let (ranks, island) = (count(ranks)? as usize, backend.trim());
                if island.is_empty() {
                    return Err(format!("a backend's name must follow the colon in {group:?}"));
                }
                if ranks > MAX_RANKS - seats.len() {
                    return Err(format!("there can be at most {MAX_RANKS} ranks"));
                }
                seats.extend(vec![Seat { host, island, on_device: island != "host" }; ranks]);
            }
        }
    }
    Ok(Topology::new(seats))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Speed {
    bytes_per_second: u64,
    latency: Option<Duration>,
    overhead: Option<Duration>,
}

fn speed(text: &str) -> Parsed<Speed> {
    const RATES: &[(&str, f64)] = &[
        ("Mbit", 125e3),
        ("Gbit", 125e6),
        ("Tbit", 125e9),
        ("MB", 1e6),
        ("GB", 1e9),
        ("TB", 1e12),
    ];
    const NANOSECONDS: &[(&str, f64)] = &[("ns", 1.0), ("us", 1e3), ("ms", 1e6), ("s", 1e9)];
    let mut parts = text.split(',');
    let rate = parts.next().unwrap_or_default().trim();
    let bytes_per_second = quantity(rate.trim_end_matches("/s"), RATES)?;
    let mut time = || {
        let nanoseconds = parts.next().map(|part| quantity(part, NANOSECONDS)).transpose()?;
        Parsed::Ok(nanoseconds.map(Duration::from_nanos))
    };
    let speed = Speed { bytes_per_second, latency: time()?, overhead: time()? };
    match (bytes_per_second, parts.next()) {
        (0, _) => Err("the bandwidth must be above zero".into()),
        (_, Some(_)) => Err("expected BANDWIDTH[,LATENCY[,OVERHEAD]]".into()),
        _ => Ok(speed),
    }
}

fn peer_links(text: &str) -> Parsed<(Interconnect, u64)> {
    let [wiring, rate] = text.split(',').collect::<Vec<_>>()[..] else {
        return Err("expected an interconnect and a bandwidth, as in switch,450GB".into());
    };
    let wiring = Interconnect::parse(wiring.trim()).map_err(|error| error.to_string())?;
    Ok((wiring, speed(rate)?.bytes_per_second))
}

fn nics(text: &str) -> Parsed<(u32, u64)> {
    let count = |text: &str| text.trim().parse::<u16>().ok().filter(|&count| count > 0);
    match text.split(',').collect::<Vec<_>>()[..] {
        [first, rate] => {
            count(first).map(|count| Ok((count.into(), speed(rate)?.bytes_per_second)))
        }
        _ => None,
    }
    .unwrap_or_else(|| Err("expected a count and a bandwidth, as in 8,400Gbit".into()))
}

/// Units match exactly, since `Gb` and `GB` are eight times apart.
fn quantity(text: &str, units: &[(&str, f64)]) -> Parsed<u64> {
    let number = text.trim().trim_end_matches(|letter: char| letter.is_ascii_alphabetic());
    let unit = units.iter().find(|(name, _)| *name == &text.trim()[number.len()..]);
    match (number.trim().parse::<f64>(), unit) {
        (Ok(number), Some((_, scale))) if (0.0..1e18).contains(&(number * scale)) => {
            Ok((number * scale).round() as u64)
        }
        _ => {
            let names: Vec<_> = units.iter().map(|&(name, _)| name).collect();
            Err(format!("{text:?} is not a number with one of the units {}", names.join(", ")))
        }
    }
}

fn slice(text: &str) -> Parsed<SlotSize> {
    Ok(SlotSize::try_from(size(text)?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_repeat_and_hold_islands() {
        let topology = topology("2x2:XPU+1, 1:xpu").unwrap();
        assert_eq!(topology.hosts().collect::<Vec<_>>(), [&[0, 1, 2][..], &[3, 4, 5], &[6]]);
        assert_eq!(topology.islands().map(<[u32]>::len).collect::<Vec<_>>(), [2, 1, 2, 1, 1]);
        assert!(topology.has_devices() && !self::topology("2:host,2").unwrap().has_devices());
        for bad in ["", "0", "x", "2x", "0x2", "2,", "2+", "2:", "cuda", "16385", "4000000000x1"] {
            assert!(self::topology(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn speeds_are_in_bits_or_bytes() {
        let latency = Some(Duration::from_nanos(1500));
        let expected = Speed { bytes_per_second: 125_000_000, latency, overhead: None };
        assert_eq!([speed("1Gbit/s, 1.5 us"), speed("125MB,1500ns")], [Ok(expected), Ok(expected)]);
        for bad in ["", "1", "1Gb", "0GB", "-1GB", "1e30GB", "1GB,1", "1GB,1s,1s,1s", "1GB,é"] {
            assert!(speed(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn peer_links_are_a_wiring_and_a_bandwidth() {
        assert_eq!(peer_links("switch, 450GB"), Ok((Interconnect::Switch, 450_000_000_000)));
        for bad in ["", "switch", "ring,1GB", "bus,0GB", "mesh,1GB,1us"] {
            assert!(peer_links(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn nics_are_a_count_and_a_bandwidth() {
        assert_eq!(nics("8, 400Gbit"), Ok((8, 50_000_000_000)));
        for bad in ["", "8", "0,1GB", "x,1GB", "70000,1GB", "8,0GB", "8,1GB,1us"] {
            assert!(nics(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn the_help_gives_the_real_defaults() {
        use clap::{Args, Command, FromArgMatches};
        let mut command = Cluster::augment_args(Command::new("cluster"));
        let mut words = ["cluster", "--hosts", "1"].map(String::from).to_vec();
        for flag in command.get_arguments().filter(|it| it.get_value_names().unwrap()[0] == "SPEED")
        {
            let help = flag.get_help().unwrap().to_string();
            let default = help.split_once("[default: ").unwrap().1.trim_end_matches(']');
            words.push(format!("--{}={default}", flag.get_long().unwrap()));
        }
        assert_eq!(words.len(), 6);
        let cluster = Cluster::from_arg_matches(&command.try_get_matches_from_mut(words).unwrap());
        assert_eq!(cluster.unwrap().model(), Model::default());
    }
}
