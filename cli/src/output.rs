//! Reports on standard output, and progress on standard error.

use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use crate::failure::{Failure, Result};

/// Prints `text`. A reader that has gone, as `head` does, ends the command quietly.
pub fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).map_err(|error| {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Failure::silent(0),
            _ => Failure::failed(format!("cannot write to standard output: {error}")),
        }
    })
}

pub fn warn(news: impl std::fmt::Display) {
    Failure::failed(format_args!("warning: {news}")).report();
}

pub fn print_json(report: &impl Serialize) -> Result<()> {
    print(&(serde_json::to_string_pretty(report).map_err(Failure::failed)? + "\n"))
}

pub fn is_same_file(one: &Path, other: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
    identity(one).is_some_and(|one| Some(one) == identity(other))
}

/// Refuses to write a report over the file that it is made from.
pub fn check_not_input(output: &Path, input: &Path) -> Result<()> {
    match is_same_file(output, input) {
        true => Err(Failure::unwritable(output, "it is the command's input")),
        false => Ok(()),
    }
}

/// A bar that only rank 0 draws, and only on a terminal. It has no ticking thread, which would
/// disturb timings.
pub fn progress_bar(rank: usize, total: usize) -> ProgressBar {
    if rank != 0 {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template("{bar:24} {pos}/{len} {elapsed} {wide_msg}");
    ProgressBar::new(total as u64)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_finish(ProgressFinish::AndClear)
}

/// "1 rank", "2 ranks".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// "2 ranks on host", or for a mix "3 ranks as threads on cuda (2), host (1)".
pub fn describe_ranks(backends: &[String], threads: bool) -> String {
    let tallies = tally(backends);
    let names: Vec<_> = match tallies[..] {
        [(name, _)] => vec![name.clone()],
        _ => tallies.iter().map(|(name, ranks)| format!("{name} ({ranks})")).collect(),
    };
    let how = if threads { " as threads" } else { "" };
    format!("{}{how} on {}", counted(backends.len(), "rank"), names.join(", "))
}

/// Each distinct item and how often it occurs, in order of first appearance.
pub fn tally<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Vec<(T, usize)> {
    let mut tallies: Vec<(T, usize)> = Vec::new();
    for item in items {
        match tallies.iter_mut().find(|(seen, _)| *seen == item) {
            Some((_, count)) => *count += 1,
            None => tallies.push((item, 1)),
        }
    }
    tallies
}

/// A size for people to read: "512 B", "7.8 GiB".
pub fn bytes(bytes: u128) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let unit = (bytes.max(1).ilog(1024) as usize).min(UNITS.len() - 1);
    let number = format!("{:.1}", bytes as f64 / (1u64 << (10 * unit)) as f64);
    format!("{} {}", number.trim_end_matches(".0"), UNITS[unit])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_summarised_by_backend() {
        assert_eq!(describe_ranks(&["host".into()], false), "1 rank on host");
        let mix = ["cuda", "host", "cuda"].map(String::from);
        assert_eq!(describe_ranks(&mix, true), "3 ranks as threads on cuda (2), host (1)");
    }

    #[test]
    fn sizes_take_the_largest_unit_that_fits() {
        let sizes = [0, 1000, 1536, 100 << 20, 1 << 70].map(bytes);
        assert_eq!(sizes, ["0 B", "1000 B", "1.5 KiB", "100 MiB", "1024 EiB"]);
    }
}
