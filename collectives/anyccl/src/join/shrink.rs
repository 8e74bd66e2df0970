//! Carrying on with the ranks that are left.

use crate::{Communicator, Config, Error, Result};

impl Communicator {
    /// Makes a communicator of the ranks that are left, in their present order. This one may be
    /// sound, failed or aborted, and stays as it is.
    ///
    /// It leaves out the ranks that have died or dropped this communicator, and those in any rank's
    /// `exclude`, which need not call it and get an error if they do. Every other rank must call
    /// it, and all get the same members even if more ranks die meanwhile.
    /// [`parent_ranks`](Self::parent_ranks) says who they are.
    ///
    /// It fails unless most of the ranks that are not known to be gone answer, so that only one side
    /// of a broken network goes on. See [`Config::shrink_minority`].
    ///
    /// The new communicator has this one's device and settings, and is independent of it.
    ///
    /// ```
    /// let mut comm = anyccl::Communicator::from_env()?;
    /// while comm.barrier().is_err() {
    ///     comm = comm.shrink(&[])?;
    /// }
    /// # Ok::<(), anyccl::Error>(())
    /// ```
    pub fn shrink(&self, exclude: &[usize]) -> Result<Communicator> {
        self.shrink_with(exclude, &Config::new())
    }

    /// As [`shrink`](Self::shrink), with the settings that `config` has in place of this
    /// communicator's. Its rank, rendezvous and secret play no part, and its timeout also bounds
    /// the shrink. A rank that cannot get ready with them is left out.
    pub fn shrink_with(&self, exclude: &[usize], config: &Config) -> Result<Communicator> {
        Error::check_not_forked(self.context.origin)?;
        let (rank, size) = (self.rank(), self.size());
        if let Some(stranger) = exclude.iter().find(|&&excluded| excluded >= size) {
            let problem = format!("cannot exclude rank {stranger}: there are {size} ranks");
            return Err(Error::InvalidArgument(problem));
        }
        self.context.acknowledge_if_failed();
        let ready = match exclude.contains(&rank) {
            true => Err(Error::InvalidArgument(format!(
                "rank {rank} is excluded from the shrink by its own list"
            ))),
            false => self.get_ready(config),
        };
        let exclude = exclude.iter().map(|&rank| rank as u32).collect();
        let (parent, calls) = (&self.context.endpoint, self.context.collective_calls());
        match ready {
            Ok((pending, device, settings)) => {
                let (endpoint, ranks) = parent
                    .shrink(pending, exclude, calls, config.shrink_minority)
                    .map_err(Error::from_failure)?;
                self.context.acknowledge_if_failed();
                let ranks = ranks.into_iter().map(|rank| rank as usize).collect();
                Communicator::new(endpoint, device, &settings)
                    .made_of(self, ranks)
                    .shrunk_with_vendor_library()
            }
            Err(error) => {
                parent.stay_out_of_shrink(exclude, calls);
                Err(error)
            }
        }
    }
}
