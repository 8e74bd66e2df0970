//! What a launcher's variables say about its job.

use std::fs;

use super::{Environment, World};
use crate::{Error, Result};

/// A program that starts ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Launcher {
    /// Or anything else that sets `RANK` and `WORLD_SIZE`.
    Torchrun,
    OpenMpi,
    /// `mpirun_rsh`, whose variables have changed their names with each major release.
    Mvapich3,
    Mvapich2,
    Mvapich1,
    /// MPICH's and Intel MPI's `mpiexec`, or anything else that sets `PMI_RANK` and `PMI_SIZE`.
    Hydra,
    Flux,
    /// IBM's `jsrun`.
    Jsm,
    /// HPE's `mpiexec`.
    Pals,
    /// Cray's `aprun`.
    Alps,
    /// Any that serves PMI on a port.
    PmiPort,
    Pmix,
    Slurm,
}

/// Inner launchers come first, since one often runs inside another's job.
const ALL: [Launcher; 13] = {
    use Launcher::*;
    [
        Torchrun, OpenMpi, Mvapich3, Mvapich2, Mvapich1, Hydra, Flux, Jsm, Pals, Alps, PmiPort,
        Pmix, Slurm,
    ]
};

/// Slurm's numbers for the batch, extern and interactive steps start here. None has tasks.
const SPECIAL_STEPS: usize = 0xffff_fff0;

/// The names of a launcher's variables. One that it lacks is empty, and so is never set.
struct Variables {
    rank: &'static str,
    size: &'static str,
    local_rank: &'static str,
    local_size: &'static str,
}

/// What one launcher's variables say of this process.
#[derive(Clone, Copy)]
struct Claim {
    launcher: Launcher,
    rank: Option<usize>,
    size: Option<usize>,
}

impl Claim {
    fn agrees_with(&self, world: World) -> bool {
        self.rank == Some(world.rank) && self.size.is_none_or(|size| size == world.size)
    }

    fn is_one_of_many(&self, environment: &Environment) -> bool {
        let local_size = environment.number(self.launcher.variables(environment).local_size);
        let counts = [self.size, local_size.ok().flatten()];
        self.rank.is_some_and(|rank| rank > 0 || counts.iter().any(|&count| count > Some(1)))
    }
}

impl Launcher {
    /// The innermost launcher's rank and size.
    pub(super) fn innermost_world(environment: &Environment) -> Result<Option<World>> {
        let mut claims =
            Self::claims(environment).skip(Self::has_copy_of_slurms(environment).into());
        let Some(first) = claims.next().transpose()? else { return Ok(None) };
        let others: Vec<_> = claims.flatten().collect();
        // Half of a pair is completed by the next launcher that has the other half, if they agree.
        let ranked = others.iter().find(|other| other.rank.is_some());
        let ranked = ranked.filter(|other| other.size.is_none() || other.size == first.size);
        let sized = others.iter().find(|other| other.size.is_some());
        // A lone task may be the script that has called the launcher.
        let sized = sized.filter(|other| {
            other.rank.is_none() || other.rank == first.rank && other.size > Some(1)
        });
        let [ranked, sized] = [(first.rank, ranked), (first.size, sized)]
            .map(|(own, other)| *other.filter(|_| own.is_none()).unwrap_or(&first));
        let rank_name = ranked.launcher.variables(environment).rank;
        let size_name = sized.launcher.variables(environment).size;

        let problem = match (ranked.rank, sized.size) {
            (Some(rank), Some(size)) => match (World { rank, size }).checked() {
                Err(error) => format!("{rank_name} and {size_name}: {error}"),
                Ok(world) => match Self::of_many(environment).filter(|_| size == 1) {
                    None => return Ok(Some(world)),
                    Some(names) => format!(
                        "{size_name} is 1, but a launcher started this process as one of many \
                         ({names}); unset the variables that are wrong"
                    ),
                },
            },
            (None, _) => format!("{size_name} is set, but {rank_name} is not"),
            _ if first.launcher == Self::Torchrun => {
                format!("{rank_name} is set, but {size_name} is not")
            }
            _ => format!(
                "{rank_name} is set, but the number of ranks is unknown; set WORLD_SIZE to it"
            ),
        };
        Err(Error::Config(problem))
    }

    /// The variables which show that this process is one of several that a launcher started.
    fn of_many(environment: &Environment) -> Option<String> {
        // A torchrun is told its number of ranks, and knows that it may be one of many.
        let considered = if environment.has("TORCHELASTIC_RUN_ID") { 1 } else { ALL.len() };
        let claims = Self::claims(environment).take(considered).flatten();
        let names: Vec<_> = (claims.filter(|claim| claim.is_one_of_many(environment)))
            .map(|claim| claim.launcher.variables(environment).rank)
            .collect();
        (!names.is_empty()).then(|| names.join(", "))
    }

    /// The same, or else the variable that gives this process a rank among an unknown number.
    pub(super) fn perhaps_of_many(environment: &Environment) -> Option<String> {
        Self::of_many(environment).or_else(|| {
            let ranked = Self::claims(environment).flatten().find(|claim| claim.rank.is_some())?;
            let is_unknown = Self::innermost_world(environment).is_err() && ranked.size.is_none();
            is_unknown.then(|| ranked.launcher.variables(environment).rank.into())
        })
    }

    /// Container hooks set `RANK` and `WORLD_SIZE` for each Slurm task, which may go on to run `mpirun`.
    fn has_copy_of_slurms(environment: &Environment) -> bool {
        let [ours, slurms] = [Self::Torchrun, Self::Slurm].map(|it| {
            it.claim(environment).ok().flatten().and_then(|claim| claim.rank.zip(claim.size))
        });
        ours.is_some() && ours == slurms && !environment.has("TORCHELASTIC_RUN_ID")
    }

    /// Those that number this process as the innermost does. A script may have copied one's
    /// variables to another's; any others describe a job around this one.
    pub fn in_charge(environment: &Environment) -> impl Iterator<Item = (Self, World)> {
        let innermost = Self::innermost_world(environment).ok().flatten();
        Self::claims(environment).flatten().filter_map(move |claim| {
            Some((claim.launcher, innermost.filter(|&world| claim.agrees_with(world))?))
        })
    }

    fn variables(self, environment: &Environment) -> Variables {
        let [rank, size, local_rank, local_size] = match self {
            Self::Torchrun => ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"],
            Self::OpenMpi => [
                "OMPI_COMM_WORLD_RANK",
                "OMPI_COMM_WORLD_SIZE",
                "OMPI_COMM_WORLD_LOCAL_RANK",
                "OMPI_COMM_WORLD_LOCAL_SIZE",
            ],
            Self::Mvapich3 => [
                "MVP_COMM_WORLD_RANK",
                "MVP_COMM_WORLD_SIZE",
                "MVP_COMM_WORLD_LOCAL_RANK",
                "MVP_COMM_WORLD_LOCAL_SIZE",
            ],
            Self::Mvapich2 => [
                "MV2_COMM_WORLD_RANK",
                "MV2_COMM_WORLD_SIZE",
                "MV2_COMM_WORLD_LOCAL_RANK",
                "MV2_COMM_WORLD_LOCAL_SIZE",
            ],
            Self::Mvapich1 => ["MPIRUN_RANK", "MPIRUN_NPROCS", "", ""],
            Self::Hydra => ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
            Self::Flux => {
                let is_on_one_host = environment.number("FLUX_JOB_NNODES") == Ok(Some(1));
                let local_size = if is_on_one_host { "FLUX_JOB_SIZE" } else { "" };
                ["FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", local_size]
            }
            Self::Jsm => [
                "JSM_NAMESPACE_RANK",
                "JSM_NAMESPACE_SIZE",
                "JSM_NAMESPACE_LOCAL_RANK",
                "JSM_NAMESPACE_LOCAL_SIZE",
            ],
            // PALS states no size, but the user may have given it one in this variable.
            Self::Pals => ["PALS_RANKID", "PALS_NRANKS", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"],
            Self::Alps => ["ALPS_APP_PE", "", "", ""],
            Self::PmiPort => ["PMI_ID", "", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
            Self::Pmix => ["PMIX_RANK", "", "", ""],
            Self::Slurm => {
                const OF_STEP: &str = "SLURM_STEP_NUM_TASKS";
                let size = if environment.has(OF_STEP) { OF_STEP } else { "SLURM_NTASKS" };
                ["SLURM_PROCID", size, "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"]
            }
        };
        Variables { rank, size, local_rank, local_size }
    }

    fn claims(environment: &Environment) -> impl Iterator<Item = Result<Claim>> {
        ALL.into_iter().filter_map(|launcher| launcher.claim(environment).transpose())
    }

    fn claim(self, environment: &Environment) -> Result<Option<Claim>> {
        let names = self.variables(environment);
        let rank = environment.number(names.rank)?;
        let is_silent = match self {
            // Slurm also gives its variables to a batch script and to the shell of `salloc`.
            Self::Slurm => {
                let step = environment.number("SLURM_STEP_ID").ok().flatten();
                let is_script = environment.has("SLURM_JOB_ID")
                    && step.is_none_or(|step| step >= SPECIAL_STEPS);
                rank.is_none_or(|rank| rank == 0 && is_script)
            }
            // Slurm's own variables say more than those of its PMIx plug-in.
            Self::Pmix => {
                let namespace = environment.verbatim("PMIX_NAMESPACE").unwrap_or_default();
                namespace.as_encoded_bytes().starts_with(b"slurm.pmix.")
                    && environment.has("SLURM_PROCID")
            }
            // Their sizes are also set where no rank has been started.
            Self::Pals | Self::Mvapich1 => rank.is_none(),
            _ => false,
        };
        if is_silent {
            return Ok(None);
        }
        let size = environment.number(names.size)?;
        Ok(rank.or(size).map(|_| Claim { launcher: self, rank, size }))
    }

    /// The process's number among those on its host.
    pub(super) fn local_rank(environment: &Environment) -> Result<Option<usize>> {
        // A lone task that starts ranks by its own means gives them all its 0.
        let launchers = Self::in_charge(environment).filter(|(_, world)| world.size > 1);
        let first = (!Self::has_copy_of_slurms(environment)).then_some(Self::Torchrun);
        for launcher in first.into_iter().chain(launchers.map(|(launcher, _)| launcher)) {
            if let Some(number) = environment.number(launcher.variables(environment).local_rank)? {
                return Ok(Some(number));
            }
        }
        Ok(None)
    }

    /// The variables that name a job alike on all of its hosts, and those that add to the name on
    /// one. A name may repeat, but not with a port at which the launcher is listening.
    fn job_variables(self) -> [&'static [&'static str]; 2] {
        match self {
            Self::Torchrun => [
                &["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
                &["TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR"],
            ],
            Self::OpenMpi | Self::Jsm | Self::Pmix => {
                [&["PMIX_NAMESPACE"], &["PMIX_SERVER_URI2", "PMIX_SERVER_URI4"]]
            }
            Self::Mvapich1 | Self::Mvapich2 | Self::Mvapich3 => [&["MPIRUN_ID"], &["PMI_PORT"]],
            Self::Hydra | Self::PmiPort => [&[], &["I_MPI_HYDRA_UUID"]],
            Self::Flux => [&["FLUX_JOB_ID"], &["FLUX_URI"]],
            Self::Pals => [&["PALS_APID"], &[]],
            Self::Alps => [&[], &[]],
            Self::Slurm => {
                [&["SLURM_STEP_ID", "SLURM_JOB_ID"], &["SLURM_RESTART_COUNT", "SLURM_CLUSTER_NAME"]]
            }
        }
    }

    /// `None` unless the first of `variables` is set.
    fn name_from(self, environment: &Environment, variables: &[&str]) -> Option<String> {
        environment.verbatim(variables.first()?)?;
        let value = |name: &&str| environment.verbatim(name).unwrap_or_default().to_string_lossy();
        Some(format!("{self:?} {}", variables.iter().map(value).collect::<Vec<_>>().join(" ")))
    }

    /// What tells this job, and this start of it, from any other on its host. `None` unless all
    /// `size` ranks are here.
    pub fn local_job(self, environment: &Environment, size: usize) -> Option<String> {
        // Slurm lists the counts of several nodes, which is no number.
        environment
            .number(self.variables(environment).local_size)
            .ok()?
            .filter(|&it| it == size)?;
        let proxy = matches!(self, Self::Hydra | Self::PmiPort).then(hydra_proxy).flatten();
        proxy.or_else(|| self.name_from(environment, &self.job_variables().concat()))
    }

    /// What tells this job from others, wherever its ranks are.
    pub fn job(self, environment: &Environment, size: usize) -> Option<String> {
        // The parts of a heterogeneous job have different numbers.
        if self == Self::Slurm && environment.has("SLURM_HET_SIZE") {
            return None;
        }
        // Flux spells its ids by each host's locale.
        let name =
            self.name_from(environment, self.job_variables()[0]).map(|it| it.replace('ƒ', "f"));
        name.or_else(|| self.local_job(environment, size))
    }

    /// A command that gives `setting` to every rank.
    pub fn passing(self, setting: &str) -> Option<String> {
        match self {
            Self::Torchrun | Self::Alps | Self::PmiPort | Self::Pmix => None,
            Self::OpenMpi => Some(format!("mpirun -x {setting}")),
            Self::Mvapich1 | Self::Mvapich2 | Self::Mvapich3 => {
                Some(format!("mpirun_rsh ... {setting}"))
            }
            Self::Hydra => Some(format!("mpiexec -genv {}", setting.replacen('=', " ", 1))),
            Self::Flux => Some(format!("flux run --env={setting}")),
            Self::Jsm => Some(format!("jsrun -E {setting}")),
            Self::Pals => Some(format!("mpiexec --env {setting}")),
            Self::Slurm => Some(format!("srun --export=ALL,{setting}")),
        }
    }
}

/// MPICH names its job in no variable. But one process starts all of a host's ranks, perhaps through
/// scripts, and its id and the time of its start do not come again.
fn hydra_proxy() -> Option<String> {
    let mut process = std::os::unix::process::parent_id();
    loop {
        let stat = fs::read(format!("/proc/{process}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // The name, in brackets, may hold anything. The third field follows it.
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
        let field = |number: usize| rest.split_whitespace().nth(number - 3);
        if name == "hydra_pmi_proxy" {
            let namespace = fs::read_link("/proc/self/ns/pid").unwrap_or_default();
            return Some(format!("{process} {} {}", field(22)?, namespace.display()));
        }
        process = field(4)?.parse().ok()?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_local_rank_is_never_that_of_a_job_around_this_one() {
        let local_rank = |variables: &str| Launcher::local_rank(&Environment::of_words(variables));
        let task = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1";
        let mpiexec = "PMI_RANK=2 PMI_SIZE=4 MPI_LOCALRANKID=2";
        for (variables, expected) in [
            (task.to_owned(), Some(1)),
            (format!("{task} RANK=5 WORLD_SIZE=8"), Some(1)),
            (format!("{task} RANK=21 WORLD_SIZE=32"), None),
            (format!("{task} RANK=21 WORLD_SIZE=32 LOCAL_RANK=3"), Some(3)),
            (format!("{task} {mpiexec}"), Some(2)),
            ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_LOCALID=0".into(), None),
            ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0 SLURM_JOB_ID=7".into(), None),
            ("LOCAL_RANK=2".into(), Some(2)),
            ("PMI_RANK=5 PMI_SIZE=8 PALS_RANKID=5 PALS_LOCAL_RANKID=1".into(), Some(1)),
            (
                "PMI_RANK=5 PMI_SIZE=8 FLUX_TASK_RANK=5 FLUX_JOB_SIZE=8 FLUX_TASK_LOCAL_ID=1"
                    .into(),
                Some(1),
            ),
            (format!("{task} RANK=5 WORLD_SIZE=8 LOCAL_RANK=0"), Some(0)),
            (format!("{task} RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 {mpiexec}"), Some(2)),
        ] {
            assert_eq!(local_rank(&variables), Ok(expected), "{variables}");
        }
    }
}
