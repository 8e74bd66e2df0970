//! Making smaller communicators out of a larger one.

use std::collections::HashMap;

use anyccl_control::{Endpoint, Failure, PeerInfo, PendingEndpoint, Profile};

use super::profile;
use crate::config::Settings;
use crate::device::Equipment;
use crate::{Communicator, Config, Device, Error, Parts, Result};

/// What a rank says in place of its peer info's length when it could not get ready.
const UNREADY: i64 = -2;
/// The same when it offers to share connections, for which the others need only its name.
const SHARES: i64 = -1;
const NO_COLOR: i64 = -1;

/// What each rank tells all the others.
struct Claim {
    color: i64,
    key: i64,
    info_len: i64,
    name: i64,
}

type Ready = (PendingEndpoint, Equipment, Settings);
type Open = fn(&Endpoint, Profile) -> std::result::Result<PendingEndpoint, Failure>;

impl Communicator {
    /// Splits the ranks into one new communicator for each `color`, ordered by `key` and then by
    /// their rank here. A rank that passes `None` joins none. Every rank must call it.
    ///
    /// The new communicator has this one's device and settings, and is independent of it.
    ///
    /// ```
    /// let comm = anyccl::Communicator::from_env()?;
    /// let pair = comm.split(Some(comm.rank() as u32 / 2), 0)?.unwrap();
    /// assert_eq!(pair.rank(), comm.rank() % 2);
    /// # Ok::<(), anyccl::Error>(())
    /// ```
    pub fn split(&self, color: Option<u32>, key: i32) -> Result<Option<Communicator>> {
        self.split_with(color, key, &Config::new())
    }

    /// As [`split`](Self::split), with the settings that `config` has in place of this
    /// communicator's. Its rank, rendezvous and secret play no part.
    pub fn split_with(
        &self,
        color: Option<u32>,
        key: i32,
        config: &Config,
    ) -> Result<Option<Communicator>> {
        Error::check_not_forked(self.context.origin)?;
        let get_ready = |open: Open| color.map(|_| self.get_ready_by(open, config)).transpose();
        let (mut ready, mut claims) =
            self.exchange_claims(color, key, get_ready(PendingEndpoint::for_split))?;
        let shares = self.can_all_share(&claims);
        if !shares && claims.iter().any(|claim| claim.info_len == SHARES) {
            let listening = match claims[self.rank()].info_len {
                SHARES => get_ready(PendingEndpoint::under),
                _ => Ok(ready),
            };
            (ready, claims) = self.exchange_claims(color, key, listening)?;
        }

        let is_member = |&rank: &usize| claims[rank].color == claims[self.rank()].color;
        let mut ranks: Vec<_> = (0..self.size()).filter(is_member).collect();
        ranks.sort_by_key(|&rank| claims[rank].key);
        let infos = match shares {
            true => Vec::new(),
            false => self.exchange_infos(ready.as_ref(), &claims, &ranks)?,
        };
        let Some((pending, device, settings)) = ready else { return Ok(None) };
        let endpoint = if shares {
            let member = |&rank: &usize| (rank as u32, claims[rank].name as u64);
            let members: Vec<_> = ranks.iter().map(member).collect();
            self.context.endpoint.sharing_child(pending, &members)
        } else {
            self.context.endpoint.child(pending, infos)
        };
        Communicator::new(endpoint.map_err(Error::from_failure)?, device, &settings)
            .made_of(self, ranks)
            .with_vendor_library()
            .map(Some)
    }

    /// A rank that cannot get ready still takes part, so that the others do not wait for it.
    fn exchange_claims(
        &self,
        color: Option<u32>,
        key: i32,
        ready: Result<Option<Ready>>,
    ) -> Result<(Option<Ready>, Vec<Claim>)> {
        let (info_len, name) = match &ready {
            Ok(Some((pending, ..))) => match pending.shared_name() {
                Some(name) => (SHARES, name as i64),
                None => (pending.info().to_bytes().len() as i64, 0),
            },
            Ok(None) => (0, 0),
            Err(_) => (UNREADY, 0),
        };
        let own = [color.map_or(NO_COLOR, i64::from), i64::from(key), info_len, name];
        let mut claims = vec![[0; 4]; self.size()];
        self.all_gather((&own, claims.as_flattened_mut()))?;
        let ready = ready?;
        let check = |(rank, [color, key, info_len, name]): (usize, [i64; 4])| {
            let is_ready = (SHARES..=PeerInfo::MAX_BYTES as i64).contains(&info_len);
            is_ready.then_some(Claim { color, key, info_len, name }).ok_or_else(|| unready(rank))
        };
        Ok((ready, claims.into_iter().enumerate().map(check).collect::<Result<_>>()?))
    }

    /// Whether every new communicator can share its connections, so that no more need be exchanged.
    fn can_all_share(&self, claims: &[Claim]) -> bool {
        let mut first_ranks = HashMap::new();
        (0..).zip(claims).filter(|(_, claim)| claim.color != NO_COLOR).all(|(rank, claim)| {
            let first = *first_ranks.entry(claim.color).or_insert(rank);
            claim.info_len == SHARES && self.context.endpoint.can_share(first, rank)
        })
    }

    /// Gives the peer infos of `members`, if this rank is to join them.
    fn exchange_infos(
        &self,
        ready: Option<&Ready>,
        claims: &[Claim],
        members: &[usize],
    ) -> Result<Vec<PeerInfo>> {
        let own = ready.map(|(pending, ..)| pending.info().to_bytes()).unwrap_or_default();
        let lengths: Vec<_> = claims.iter().map(|claim| claim.info_len.max(0) as usize).collect();
        let mut all = vec![0u8; lengths.iter().sum()];
        self.all_gather_v((&own, &mut all), Parts::packed(&lengths))?;
        let mut rest = all.as_slice();
        let parts: Vec<_> = lengths.iter().filter_map(|&len| rest.split_off(..len)).collect();
        let info = |&rank: &usize| PeerInfo::from_bytes(parts[rank]).ok_or_else(|| unready(rank));
        members.iter().filter(|_| ready.is_some()).map(info).collect()
    }

    pub(super) fn get_ready(&self, config: &Config) -> Result<Ready> {
        self.get_ready_by(PendingEndpoint::under, config)
    }

    fn get_ready_by(&self, open: Open, config: &Config) -> Result<Ready> {
        let settings = config.resolve_under(&self.settings)?;
        let device = Equipment::new(match config.chooses_device() {
            true => Device::for_rank(&settings, self.rank())?,
            false => self.device().clone(),
        });
        // The ranks that this split leaves out still compete for the same cores.
        let profile =
            Profile { crowded: self.context.endpoint.is_crowded(), ..profile(&settings, &device) };
        Ok((open(&self.context.endpoint, profile).map_err(Error::from_failure)?, device, settings))
    }
}

fn unready(rank: usize) -> Error {
    Error::Remote(format!("rank {rank} could not get ready for the split"))
}
