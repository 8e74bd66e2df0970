//! Reading the small files of sysfs and procfs. One that is missing or garbled says nothing.

use std::fs;
use std::path::Path;

/// More CPUs than Linux can be built for, so that a garbled list takes no memory.
const MOST_CPUS: usize = 1 << 14;

pub fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

/// The names in a folder, in order.
pub fn names(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        entries(folder).filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort_unstable();
    names
}

pub fn read(folder: &Path, name: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(folder.join(name)).ok()?).trim().into())
}

/// A list such as `0-7,128-135`.
pub fn cpus_in(folder: &Path, name: &str) -> Option<Vec<usize>> {
    let mut cpus = Vec::new();
    for item in read(folder, name)?.split(',') {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let last = last.parse::<usize>().ok().filter(|&last| last.max(cpus.len()) < MOST_CPUS)?;
        cpus.extend(first.parse().ok()?..=last);
    }
    Some(cpus)
}
