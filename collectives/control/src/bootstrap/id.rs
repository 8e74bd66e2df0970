//! The unique id: a root's address and secret, in a fixed number of bytes.

use std::time::Duration;

use anyccl_os::random;
use anyccl_transport::Encryption;
use serde::{Deserialize, Serialize};

use super::root::{Options, run_root};
use crate::net::address::Address;
use crate::net::handshake::Key;
use crate::net::listener::Listener;
use crate::net::thread::ControlThread;
use crate::{Failure, FailureKind};

pub(super) const MAGIC: &[u8] = b"anyccl";
const FORMAT: u8 = 2;

/// All that a rank needs in order to find one root and be let in.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BootstrapId {
    pub(super) address: Address,
    secret: [u8; 16],
}

impl BootstrapId {
    /// The size of its encoding.
    pub const BYTES: usize = 128;

    /// Runs a root in this process, until all of its ranks have joined, or none has come for
    /// `timeout`.
    pub fn open(
        interfaces: Option<&str>,
        timeout: Duration,
        encryption: Encryption,
    ) -> Result<Self, Failure> {
        let listener = Listener::on_interfaces(interfaces)?;
        let id = Self::to(&listener)?;
        let (thread, key) = (ControlThread::shared()?, id.key());
        let keep_alive = thread.clone();
        let options = Options {
            time_limit: timeout,
            is_single_use: true,
            allows_clear: encryption == Encryption::Never,
            ..Default::default()
        };
        thread.spawn(async move {
            // The ranks are told how it ends.
            let _ = run_root(listener, key, options, || ()).await;
            drop(keep_alive);
        });
        Ok(id)
    }

    pub(super) fn to(listener: &Listener) -> Result<Self, Failure> {
        let secret = random().map_err(|error| FailureKind::System.because(error))?;
        Ok(Self::new(listener.address().clone(), secret))
    }

    pub(crate) fn new(address: Address, secret: [u8; 16]) -> Self {
        let mut id = Self { address, secret };
        // The last addresses are the worst.
        while id.encode().is_none() {
            id.address.tcp.pop();
        }
        id
    }

    pub(super) fn key(&self) -> Key {
        Key::new(&self.secret)
    }

    /// Encodes it.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        self.encode().expect("a bootstrap id fitted when it was made or decoded")
    }

    fn encode(&self) -> Option<[u8; Self::BYTES]> {
        let mut bytes = [0; Self::BYTES];
        let (magic, rest) = bytes.split_at_mut(MAGIC.len());
        magic.copy_from_slice(MAGIC);
        postcard::to_slice(&(FORMAT, self), rest).ok()?;
        Some(bytes)
    }

    /// Decodes one, or says why the bytes are not one.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, String> {
        if bytes.len() != Self::BYTES {
            return Err(format!("a unique id has {} bytes, not {}", Self::BYTES, bytes.len()));
        }
        match bytes.strip_prefix(MAGIC) {
            Some([FORMAT, body @ ..]) => {
                postcard::from_bytes(body).map_err(|_| "the unique id is damaged".into())
            }
            Some(_) => Err("the unique id was made by another version of anyccl".into()),
            None => Err("these bytes are not a unique id of anyccl's".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv6Addr, SocketAddr};

    use proptest::prelude::*;

    use super::*;

    fn longest() -> BootstrapId {
        let tcp = vec![SocketAddr::from((Ipv6Addr::from(u128::MAX), u16::MAX)); 8];
        BootstrapId::new(Address { network: [1; 8], name: [2; 8], unix: true, tcp }, [3; 16])
    }

    #[test]
    fn the_longest_id_fits() {
        assert_eq!(longest().address.tcp.len(), 4);
        assert!(BootstrapId::from_bytes(&longest().to_bytes()) == Ok(longest()));
    }

    #[test]
    fn other_bytes_are_named_for_what_they_are() {
        let problem = |bytes: &[u8]| BootstrapId::from_bytes(bytes).err().unwrap();
        assert_eq!(problem(&[0; 5]), "a unique id has 128 bytes, not 5");
        assert_eq!(problem(&[0; 128]), "these bytes are not a unique id of anyccl's");
        let mut newer = longest().to_bytes();
        newer[MAGIC.len()] += 1;
        assert!(problem(&newer).contains("another version"));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn whatever_decodes_also_encodes(damage in prop::collection::vec((0..128usize, any::<u8>()), 1..4)) {
            let mut bytes = longest().to_bytes();
            damage.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            if let Ok(decoded) = BootstrapId::from_bytes(&bytes) {
                prop_assert!(BootstrapId::from_bytes(&decoded.to_bytes()) == Ok(decoded));
            }
        }
    }
}
