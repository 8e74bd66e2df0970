//! Reading environment variables.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::sync::Once;
use std::time::Duration;

use anyccl_exec::log;
use anyccl_exec::log::Level;
use anyccl_hal::{Keyword, plugin};

use crate::{Error, Result};

const PREFIX: &str = "ANYCCL_";
const KNOWN: &[&str] = &[
    "ANYCCL_ALGO",
    "ANYCCL_ALGO_PATH",
    "ANYCCL_BACKEND",
    "ANYCCL_COMPRESS",
    "ANYCCL_DETERMINISTIC",
    "ANYCCL_DEVICE",
    "ANYCCL_ENCRYPT",
    "ANYCCL_HOST_ID",
    "ANYCCL_IFNAME",
    "ANYCCL_LOG",
    "ANYCCL_PEER_ACCESS",
    "ANYCCL_PLUGIN_PATH",
    "ANYCCL_RDMA",
    "ANYCCL_RELEASE_ON_FAILURE",
    "ANYCCL_RENDEZVOUS",
    "ANYCCL_RUNNER",
    "ANYCCL_SECRET",
    "ANYCCL_SINGLE_COPY",
    "ANYCCL_SLICE_BYTES",
    "ANYCCL_TIMEOUT",
    "ANYCCL_TORCH_REPLACE",
    "ANYCCL_TRACE",
    "ANYCCL_TRANSPORT",
    "ANYCCL_TUNING",
    "ANYCCL_VENDOR_LIBRARY",
];

/// A snapshot of the variables. An empty one counts as unset.
pub(crate) struct Environment(BTreeMap<OsString, OsString>);

impl Environment {
    pub fn of_process() -> Self {
        Self(std::env::vars_os().collect())
    }

    #[cfg(test)]
    pub fn of(variables: &[(&str, &str)]) -> Self {
        Self(variables.iter().map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// `words` are such as `A=1 B=2`.
    #[cfg(test)]
    pub fn of_words(words: &str) -> Self {
        Self::of(&words.split_whitespace().flat_map(|it| it.split_once('=')).collect::<Vec<_>>())
    }

    pub fn has(&self, name: &str) -> bool {
        self.verbatim(name).is_some()
    }

    /// The value as it is, for secrets and paths.
    pub fn verbatim(&self, name: &str) -> Option<&OsStr> {
        self.0.get(OsStr::new(name)).map(OsString::as_os_str).filter(|value| !value.is_empty())
    }

    /// The value without its outer spaces.
    pub fn text(&self, name: &str) -> Result<Option<String>> {
        let Some(value) = self.verbatim(name) else { return Ok(None) };
        let text = value.to_str().ok_or_else(|| bad(name, "the value is not valid UTF-8"))?.trim();
        Ok((!text.is_empty()).then(|| text.to_owned()))
    }

    /// A word, or a path with its outer spaces.
    pub fn word_or_path(&self, name: &str) -> Result<Option<String>> {
        match self.verbatim(name).and_then(OsStr::to_str) {
            Some(path) if plugin::is_path(path) => Ok(Some(path.into())),
            _ => self.text(name),
        }
    }

    pub fn keyword<K: Keyword>(&self, name: &str) -> Result<Option<K>> {
        self.text(name)?.map(|text| K::parse(&text).map_err(|error| bad(name, error))).transpose()
    }

    pub fn number(&self, name: &str) -> Result<Option<usize>> {
        self.parse(name, "a whole number", |text| text.parse().ok())
    }

    pub fn port(&self, name: &str) -> Result<Option<u16>> {
        self.parse(name, "a port from 1 to 65535", |text| {
            text.parse().ok().filter(|&port| port > 0)
        })
    }

    pub fn seconds(&self, name: &str) -> Result<Option<Duration>> {
        self.parse(name, "a number of seconds above zero", |text| {
            let seconds = text.parse().ok().filter(|&seconds: &f64| seconds > 0.0)?;
            Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
        })
    }

    pub fn flag(&self, name: &str) -> Result<Option<bool>> {
        self.parse(name, "one of 1, true, yes, on, 0, false, no, off", |text| {
            match text.to_ascii_lowercase().as_str() {
                "1" | "true" | "yes" | "on" => Some(true),
                "0" | "false" | "no" | "off" => Some(false),
                _ => None,
            }
        })
    }

    fn parse<T>(
        &self,
        name: &str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(text) = self.text(name)? else { return Ok(None) };
        match parse(&text) {
            None => Err(bad(name, format!("bad value {text:?}; expected {expected}"))),
            value => Ok(value),
        }
    }

    /// Warns once in a process, however many communicators it makes.
    pub fn warn_of_unknown_names(&self) {
        static ONCE: Once = Once::new();
        ONCE.call_once(|| {
            for (name, nearest) in self.unknown_names() {
                log::emit(Level::Warn, format_args!("{name} is unknown; did you mean {nearest}?"));
            }
        });
    }

    fn unknown_names(&self) -> impl Iterator<Item = (&str, &'static str)> {
        let names = self.0.keys().filter_map(|name| name.to_str());
        names.filter(|name| name.starts_with(PREFIX) && !KNOWN.contains(name)).filter_map(|name| {
            let suffix = name[PREFIX.len()..].to_ascii_uppercase();
            let likeness = |known: &&str| strsim::jaro_winkler(&suffix, &known[PREFIX.len()..]);
            let nearest = KNOWN.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))?;
            Some((name, *nearest))
        })
    }
}

fn bad(name: &str, problem: impl Display) -> Error {
    Error::Config(format!("{name}: {problem}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_name_is_paired_with_the_nearest_known_one() {
        let environment = Environment::of(&[
            ("ANYCCL_ALGORITHM", "ring"),
            ("ANYCCL_BACKEND", "host"),
            ("ANYCCL_TRANSPROT", "tcp"),
            ("PATH", "/bin"),
        ]);
        assert_eq!(
            environment.unknown_names().collect::<Vec<_>>(),
            [("ANYCCL_ALGORITHM", "ANYCCL_ALGO"), ("ANYCCL_TRANSPROT", "ANYCCL_TRANSPORT")]
        );
    }
}
