//! Finding each rank's file.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use crate::Result;

/// Where a job's traces are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Files {
    /// One rank's, or one that every rank follows.
    One(PathBuf),
    /// By rank.
    Each(Vec<PathBuf>),
}

/// A file's name, as its numbers and the words before each.
struct Name {
    path: PathBuf,
    fields: Vec<(String, u64)>,
}

impl Files {
    /// In a folder, the rank is the number that follows "rank", or else the one that varies.
    pub fn at(path: &Path) -> Result<Self> {
        let bad = |problem: &dyn std::fmt::Display| format!("{}: {problem}", path.display());
        if !path.metadata().map_err(|error| bad(&error))?.is_dir() {
            return Ok(Self::One(path.into()));
        }
        let entries =
            path.read_dir().and_then(|entries| entries.collect::<std::io::Result<Vec<_>>>());
        let names = entries
            .map_err(|error| bad(&error))?
            .into_iter()
            .filter_map(|entry| Name::of(entry.path()));
        by_rank(names.collect()).map(Self::Each).map_err(|problem| bad(&problem))
    }

    /// Every file, once.
    pub fn all(&self) -> &[PathBuf] {
        match self {
            Self::One(path) => std::slice::from_ref(path),
            Self::Each(paths) => paths,
        }
    }

    /// The file of `rank`.
    pub fn of(&self, rank: usize) -> Option<&Path> {
        match self {
            Self::One(path) => Some(path),
            Self::Each(paths) => paths.get(rank).map(PathBuf::as_path),
        }
    }
}

impl Name {
    fn of(path: PathBuf) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy().to_ascii_lowercase();
        let is_trace = [".json", ".gz", ".et"].iter().any(|end| name.ends_with(end));
        let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
        let (mut fields, mut words) = (Vec::new(), String::new());
        for run in runs.map(String::from_utf8_lossy) {
            match run.starts_with(|it: char| it.is_ascii_digit()) {
                true => fields.push((std::mem::take(&mut words), run.parse().unwrap_or(u64::MAX))),
                false => words = run.into(),
            }
        }
        (is_trace && !name.starts_with('.') && !fields.is_empty() && path.is_file())
            .then_some(Self { path, fields })
    }

    fn labelled_rank(&self) -> Option<u64> {
        let is_label = |words: &str| {
            let words = words.trim_end_matches(|it: char| !it.is_ascii_alphabetic());
            words.strip_suffix("rank").is_some_and(|before| !before.contains("local"))
        };
        self.fields.iter().find(|(words, _)| is_label(words)).map(|&(_, number)| number)
    }
}

fn by_rank(mut names: Vec<Name>) -> Result<Vec<PathBuf>> {
    let ranks: Vec<u64> = if names.iter().any(|name| name.labelled_rank().is_some()) {
        names.retain(|name| name.labelled_rank().is_some());
        names.iter().filter_map(Name::labelled_rank).collect()
    } else {
        // Numbers may be counted from either end, since host names come before a rank and times after.
        let fewest = names.iter().map(|name| name.fields.len()).min();
        let fewest =
            fewest.ok_or("it has no .json or .gz file with a rank's number in its name")?;
        let column = |(nth, from_end): (usize, bool)| -> Vec<u64> {
            let field = |name: &Name| {
                name.fields[if from_end { name.fields.len() - 1 - nth } else { nth }].1
            };
            names.iter().map(field).collect()
        };
        // Process ids and times vary too, but are larger.
        let merit = |column: &Vec<u64>| {
            (usize::MAX - BTreeSet::from_iter(column).len(), column.iter().max().copied())
        };
        (0..fewest)
            .flat_map(|nth| [(nth, false), (nth, true)])
            .map(column)
            .min_by_key(merit)
            .unwrap_or_default()
    };
    let mut files = BTreeMap::new();
    for (rank, Name { path, .. }) in ranks.into_iter().zip(names) {
        if let Some(other) = files.insert(rank, path.clone()) {
            return Err(format!(
                "both {} and {} seem to be of rank {rank}",
                other.display(),
                path.display()
            ));
        }
    }
    match (0..).zip(files.keys()).find(|(expected, rank)| expected != *rank) {
        Some((missing, _)) => Err(format!("the file of rank {missing} is missing")),
        None => Ok(files.into_values().collect()),
    }
}
