//! Filling in what a [`Config`] leaves unset, from the environment or from a parent communicator.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyccl_exec::log;
use anyccl_hal::plugin::SearchPath;
use anyccl_hal::{Backend, Compression, plugin};
use anyccl_transport::SlotSize;

use super::files::prepare_for_traces;
use super::plans::{Plans, Wish};
use super::tuning::Tunings;
use super::vendor::VendorLibrary;
use super::{Config, Environment, Launcher, Runner};
use crate::{Encryption, Error, Result, Transport};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
/// A longer timeout means "never", and would overflow a deadline.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

/// A [`Config`] with the environment and the defaults filled in.
#[derive(Clone)]
pub struct Settings {
    /// A name, or an absolute path: a split may come after a change of working directory.
    pub backend: OsString,
    pub extra_backends: Vec<Arc<dyn Backend>>,
    pub plugin_search: SearchPath,
    pub device: Option<usize>,
    pub local_rank: Option<usize>,
    pub transport: Transport,
    pub extra_transports: Vec<Arc<dyn anyccl_transport::Transport>>,
    pub rdma: bool,
    pub encryption: Encryption,
    pub interfaces: Option<String>,
    pub host_id: String,
    pub secret: Vec<u8>,
    pub timeout: Duration,
    pub deterministic: bool,
    pub compress: Compression,
    pub algorithm: Wish,
    pub plans: Plans,
    pub tunings: Tunings,
    pub vendor_library: VendorLibrary,
    pub trace: Option<PathBuf>,
    pub job_rank: Option<u32>,
    /// Whether the ranks that meet are known to be only some of a job's.
    pub is_subgroup: bool,
    pub slice: Option<SlotSize>,
    pub single_copy: Option<bool>,
    pub peer_access: bool,
    pub runner: Runner,
    pub release_on_failure: bool,
}

impl Settings {
    /// Whether calls may go to a vendor's library.
    pub fn hands_over(&self) -> bool {
        self.vendor_library != VendorLibrary::Off && !self.deterministic
    }

    /// Refuses settings that contradict each other.
    fn checked(self) -> Result<Self> {
        if self.deterministic && self.compress != Compression::Off {
            return Err(Error::Config(format!(
                "ANYCCL_COMPRESS is {}, which cannot give the bits that ANYCCL_DETERMINISTIC asks \
                 for; turn one of them off",
                self.compress
            )));
        }
        Ok(self)
    }
}

impl Config {
    pub(crate) fn resolve(&self) -> Result<Settings> {
        let environment = Environment::of_process();
        log::read_level(|| environment.keyword("ANYCCL_LOG"))?;
        environment.warn_of_unknown_names();
        self.resolve_in(&environment)?.checked()
    }

    /// Takes what is unset from a parent communicator, and not from the environment.
    pub(crate) fn resolve_under(&self, parent: &Settings) -> Result<Settings> {
        let (own, parent) = (self.clone(), parent.clone());
        let mut plans = Plans::load(&own.plans, own.algorithm_path.as_deref().unwrap_or_default())?;
        plans.0.extend(parent.plans.0.iter().filter(|_| own.algorithm_path.is_none()).cloned());
        Ok(Settings {
            backend: own.backend.as_deref().map_or(Ok(parent.backend), plugin::anchor)?,
            extra_backends: [own.extra_backends, parent.extra_backends].concat(),
            plugin_search: match own.plugin_path {
                Some(folders) => search_path("the plug-in path", &folders)?,
                None => parent.plugin_search,
            },
            device: own.device.or(parent.device),
            local_rank: own.local_rank.or(parent.local_rank),
            transport: own.transport.unwrap_or(parent.transport),
            extra_transports: [own.extra_transports, parent.extra_transports].concat(),
            rdma: own.rdma.unwrap_or(parent.rdma),
            encryption: checked_encryption(
                own.encryption.unwrap_or(parent.encryption),
                own.transport.unwrap_or(parent.transport),
            )?,
            interfaces: own.interfaces.or(parent.interfaces),
            host_id: own.host_id.unwrap_or(parent.host_id),
            timeout: checked_timeout(own.timeout.unwrap_or(parent.timeout))?,
            deterministic: own.deterministic.unwrap_or(parent.deterministic),
            compress: own.compress.unwrap_or(parent.compress),
            algorithm: match own.algorithm {
                Some(wish) => plans.find(wish.name()).map_err(Error::Config)?,
                None => parent.algorithm,
            },
            plans: plans.checked()?,
            tunings: own.tuning.as_deref().map_or(Ok(parent.tunings), Tunings::load)?,
            vendor_library: (own.vendor_library.as_deref())
                .map_or(Ok(parent.vendor_library), VendorLibrary::parse)?,
            trace: own.trace.as_deref().map(prepare_for_traces).transpose()?.or(parent.trace),
            slice: slice("the slice size", own.slice_bytes)?.or(parent.slice),
            single_copy: own.single_copy.or(parent.single_copy),
            peer_access: own.peer_access.unwrap_or(parent.peer_access),
            runner: own.runner.unwrap_or(parent.runner),
            release_on_failure: own.release_on_failure.unwrap_or(parent.release_on_failure),
            ..parent
        })
        .and_then(Settings::checked)
    }

    pub(crate) fn chooses_device(&self) -> bool {
        self.backend.is_some() || self.device.is_some()
    }

    fn resolve_in(&self, environment: &Environment) -> Result<Settings> {
        let timeout = or_read(&self.timeout, || environment.seconds("ANYCCL_TIMEOUT"))?;
        let transport = or_read(&self.transport, || environment.keyword("ANYCCL_TRANSPORT"))?
            .unwrap_or(Transport::Auto);
        let encryption = or_read(&self.encryption, || match environment.flag("ANYCCL_ENCRYPT") {
            Ok(Some(true)) => Ok(Some(Encryption::Always)),
            Ok(Some(false)) => Ok(Some(Encryption::Never)),
            _ => environment.keyword("ANYCCL_ENCRYPT"),
        })?;
        let text = |name| move || environment.text(name);
        let backend = or_read(&self.backend, || environment.word_or_path("ANYCCL_BACKEND"))?;
        let (plans, algorithm) = self.algorithms_in(environment)?;
        let tables = self.tuning.as_deref().or(environment.verbatim("ANYCCL_TUNING"));
        let launched = Launcher::innermost_world(environment).ok().flatten();
        Ok(Settings {
            backend: plugin::anchor(backend.as_deref().unwrap_or("auto"))?,
            extra_transports: self.extra_transports.clone(),
            extra_backends: self.extra_backends.clone(),
            plugin_search: self.plugin_search_in(environment)?,
            device: or_read(&self.device, || environment.number("ANYCCL_DEVICE"))?,
            local_rank: or_read(&self.local_rank, || Launcher::local_rank(environment))?,
            transport,
            encryption: checked_encryption(encryption.unwrap_or(Encryption::Auto), transport)?,
            rdma: or_read(&self.rdma, || environment.flag("ANYCCL_RDMA"))?.unwrap_or(true),
            interfaces: or_read(&self.interfaces, text("ANYCCL_IFNAME"))?,
            host_id: or_read(&self.host_id, text("ANYCCL_HOST_ID"))?.unwrap_or_default(),
            secret: self.secret_in(environment),
            timeout: checked_timeout(timeout.unwrap_or(DEFAULT_TIMEOUT))?,
            deterministic: or_read(&self.deterministic, || {
                environment.flag("ANYCCL_DETERMINISTIC")
            })?
            .unwrap_or(false),
            compress: or_read(&self.compress, || environment.keyword("ANYCCL_COMPRESS"))?
                .unwrap_or(Compression::Off),
            algorithm,
            plans,
            tunings: Tunings::load(tables.unwrap_or_default())?,
            vendor_library: VendorLibrary::resolve(self.vendor_library.as_deref(), environment)?,
            trace: (self.trace.as_deref().or(environment.verbatim("ANYCCL_TRACE").map(Path::new)))
                .map(prepare_for_traces)
                .transpose()?,
            job_rank: self
                .job_rank
                .or(launched.map(|world| world.rank))
                .map(checked_job_rank)
                .transpose()?,
            is_subgroup: self.is_subgroup
                || launched.zip(self.world).is_some_and(|(job, own)| own.size < job.size),
            single_copy: or_read(&self.single_copy, || environment.flag("ANYCCL_SINGLE_COPY"))?,
            peer_access: or_read(&self.peer_access, || environment.flag("ANYCCL_PEER_ACCESS"))?
                .unwrap_or(true),
            runner: or_read(&self.runner, || environment.keyword("ANYCCL_RUNNER"))?
                .unwrap_or(Runner::Auto),
            release_on_failure: or_read(&self.release_on_failure, || {
                environment.flag("ANYCCL_RELEASE_ON_FAILURE")
            })?
            .unwrap_or(false),
            slice: match self.slice_bytes {
                None => slice("ANYCCL_SLICE_BYTES", environment.number("ANYCCL_SLICE_BYTES")?),
                set => slice("the slice size", set),
            }?,
        })
    }

    pub(crate) fn secret_in(&self, environment: &Environment) -> Vec<u8> {
        (self.secret.clone())
            .or_else(|| Some(environment.verbatim("ANYCCL_SECRET")?.as_encoded_bytes().into()))
            .unwrap_or_default()
    }

    /// The timeout and the interfaces with which to report a failure, which may be a bad setting.
    pub(crate) fn for_report(&self, environment: &Environment) -> (Duration, Option<String>) {
        let timeout = or_read(&self.timeout, || environment.seconds("ANYCCL_TIMEOUT"));
        let timeout = timeout.ok().flatten().and_then(|timeout| checked_timeout(timeout).ok());
        let interfaces = or_read(&self.interfaces, || environment.text("ANYCCL_IFNAME"));
        (timeout.unwrap_or(DEFAULT_TIMEOUT), interfaces.ok().flatten())
    }

    pub(super) fn plugin_search_in(&self, environment: &Environment) -> Result<SearchPath> {
        const NAME: &str = "ANYCCL_PLUGIN_PATH";
        match &self.plugin_path {
            Some(folders) => search_path("the plug-in path", folders),
            None => search_path(NAME, environment.verbatim(NAME).unwrap_or_default()),
        }
    }

    pub(super) fn algorithms_in(&self, environment: &Environment) -> Result<(Plans, Wish)> {
        let files = self.algorithm_path.as_deref().or(environment.verbatim("ANYCCL_ALGO_PATH"));
        let plans = Plans::load(&self.plans, files.unwrap_or_default())?;
        let algorithm = match &self.algorithm {
            Some(wish) => plans.find(wish.name()).map_err(Error::Config)?,
            None => plans
                .find(environment.text("ANYCCL_ALGO")?.as_deref().unwrap_or("auto"))
                .map_err(|problem| Error::Config(format!("ANYCCL_ALGO: {problem}")))?,
        };
        Ok((plans, algorithm))
    }
}

fn search_path(setting: &str, folders: &OsStr) -> Result<SearchPath> {
    SearchPath::parse(folders).map_err(|problem| Error::Config(format!("{setting}: {problem}")))
}

fn slice(setting: &str, bytes: Option<usize>) -> Result<Option<SlotSize>> {
    let size = bytes.map(SlotSize::try_from).transpose();
    size.map_err(|problem| Error::Config(format!("{setting}: {problem}")))
}

fn checked_encryption(encryption: Encryption, transport: Transport) -> Result<Encryption> {
    if (encryption, transport) == (Encryption::Always, Transport::Ofi) {
        let problem = "ANYCCL_ENCRYPT is 1, but the transport is ofi, which is not encrypted";
        return Err(Error::Config(problem.into()));
    }
    Ok(encryption)
}

fn checked_job_rank(rank: usize) -> Result<u32> {
    rank.try_into().map_err(|_| Error::Config(format!("the job rank {rank} is too large")))
}

pub fn checked_timeout(timeout: Duration) -> Result<Duration> {
    if timeout.is_zero() {
        return Err(Error::Config("the timeout must be above zero".into()));
    }
    Ok(timeout.min(LONGEST_TIMEOUT))
}

/// Reads the environment only for what code left unset, so that code also beats a bad value.
fn or_read<T: Clone>(
    set: &Option<T>,
    read: impl FnOnce() -> Result<Option<T>>,
) -> Result<Option<T>> {
    if set.is_some() { Ok(set.clone()) } else { read() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Algorithm;

    fn resolve(config: Config, variables: &[(&str, &str)]) -> Result<Settings> {
        config.resolve_in(&Environment::of(variables))
    }

    #[test]
    fn keywords_ignore_case_and_spaces_but_secrets_do_not() {
        let variables = [
            ("ANYCCL_TRANSPORT", " TCP "),
            ("ANYCCL_ALGO", "Ring"),
            ("ANYCCL_DETERMINISTIC", "True"),
            ("ANYCCL_TIMEOUT", " 1.5"),
            ("ANYCCL_SECRET", " Open Sesame "),
            ("ANYCCL_DEVICE", "  "),
        ];
        let settings = resolve(Config::new(), &variables).unwrap();
        assert_eq!(settings.transport, Transport::Tcp);
        assert_eq!(settings.algorithm, Wish::BuiltIn(Algorithm::Ring));
        assert!(settings.deterministic);
        assert_eq!(settings.timeout, Duration::from_millis(1500));
        assert_eq!(settings.secret, b" Open Sesame ");
        assert_eq!(settings.device, None);
    }

    #[test]
    fn code_beats_the_environment_even_where_that_is_wrong() {
        let config = Config::new().transport(Transport::Shm).algorithm(None);
        let settings =
            resolve(config, &[("ANYCCL_TRANSPORT", "pigeon"), ("ANYCCL_ALGO", "ring")]).unwrap();
        assert_eq!((settings.transport, settings.algorithm), (Transport::Shm, Wish::Auto));
    }

    #[test]
    fn a_bad_value_names_the_variable_and_what_is_good() {
        for (name, value, expected) in [
            ("ANYCCL_TRANSPORT", "pigeon", "expected one of auto, shm, tcp"),
            ("ANYCCL_ALGO", "star", "one_shot, direct, ring"),
            ("ANYCCL_COMPRESS", "zip", "expected one of off, fp8, int8"),
            ("ANYCCL_DETERMINISTIC", "2", "expected one of 1, true"),
            ("ANYCCL_DEVICE", "-1", "a whole number"),
            ("ANYCCL_ENCRYPT", "aes", "expected one of auto, 1, 0"),
            ("ANYCCL_PLUGIN_PATH", "/opt:.", "expected absolute folders"),
            ("ANYCCL_RDMA", "verbs", "expected one of 1, true"),
            ("ANYCCL_RELEASE_ON_FAILURE", "later", "expected one of 1, true"),
            ("ANYCCL_SINGLE_COPY", "twice", "expected one of 1, true"),
            ("ANYCCL_SLICE_BYTES", "200000", "a power of two from 128 KiB"),
            ("ANYCCL_TIMEOUT", "0", "seconds above zero"),
            ("ANYCCL_TIMEOUT", "nan", "seconds above zero"),
            ("ANYCCL_VENDOR_LIBRARY", "on", "expected off, auto or a path"),
        ] {
            let message = resolve(Config::new(), &[(name, value)]).err().unwrap().to_string();
            assert!(message.starts_with(name) && message.contains(expected), "{message}");
        }
    }

    #[test]
    fn encrypting_everything_rules_out_libfabric() {
        let variables = [("ANYCCL_ENCRYPT", "On"), ("ANYCCL_TRANSPORT", "ofi")];
        let message = resolve(Config::new(), &variables).err().unwrap().to_string();
        assert!(message.starts_with("ANYCCL_ENCRYPT is 1, but the transport is ofi"), "{message}");
        let parent = resolve(Config::new(), &variables[..1]).unwrap();
        assert!(Config::new().transport(Transport::Ofi).resolve_under(&parent).is_err());
    }

    #[test]
    fn a_job_rank_is_not_cut_short() {
        let error = resolve(Config::new().job_rank(1 << 32), &[]).err().unwrap();
        assert_eq!(error.to_string(), "the job rank 4294967296 is too large");
    }

    #[test]
    fn an_endless_timeout_still_makes_a_deadline() {
        for settings in [
            resolve(Config::new().timeout(Duration::MAX), &[]),
            resolve(Config::new(), &[("ANYCCL_TIMEOUT", "inf")]),
        ] {
            assert_eq!(settings.unwrap().timeout, LONGEST_TIMEOUT);
        }
    }
}
