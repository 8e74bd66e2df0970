//! Encrypting a connection with the Noise protocol, as `snow` implements it.
//!
//! No length travels in the clear. A reader knows how long the next record is from what it has
//! already authenticated, so a changed bit is an error at once, and never a wait for more bytes.

use std::sync::{Arc, PoisonError, RwLock};
use std::{fmt, io};

use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::{CryptoResolver, DefaultResolver, RingResolver};
use snow::types::{self, Dh, Hash, Random};
use snow::{Builder, HandshakeState, StatelessTransportState};

anyccl_hal::keywords! {
    /// Which connections are encrypted.
    #[non_exhaustive]
    pub enum Encryption ("encryption setting") {
        /// TCP, unless both ranks are known to be on one host.
        Auto = "auto",
        /// Every TCP connection. Nothing else is used between hosts.
        Always = "1",
        /// None.
        Never = "0",
    }
}

/// Both ends know a key beforehand, and each adds a new one of its own for forward secrecy.
const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
const TAG_BYTES: usize = 16;
/// The most plaintext in one Noise message. It stays in the nearest cache between its copy and its
/// encryption.
pub const RECORD_BYTES: usize = 16 << 10;
/// A key serves at most 64 GiB, which is well within what TLS 1.3 allows AES-GCM.
const RECORDS_PER_KEY: u64 = if cfg!(test) { 100 } else { 1 << 22 };

/// What `len` bytes take once they are encrypted.
pub const fn encrypted_len(len: usize) -> usize {
    len + len.div_ceil(RECORD_BYTES) * TAG_BYTES
}

/// What has arrived is not what a holder of the key has sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("its data was changed on the network, and failed authentication")]
pub struct Tampered;

/// One end's part in agreeing on keys. The dialer writes a message and reads one, and the other end
/// reads and then writes.
#[derive(Debug)]
pub struct KeyExchange(Box<HandshakeState>);

impl KeyExchange {
    /// The length of each message: a public key and a tag.
    pub const MESSAGE_BYTES: usize = 32 + TAG_BYTES;

    /// It succeeds only if both ends have the same `key`, and have seen the same `prologue`.
    pub fn new(key: &[u8; 32], prologue: &[u8], has_dialed: bool) -> io::Result<Self> {
        let build = || {
            let builder = Builder::with_resolver(PROTOCOL.parse()?, Box::new(Primitives));
            let builder = builder.psk(0, key)?.prologue(prologue)?;
            if has_dialed { builder.build_initiator() } else { builder.build_responder() }
        };
        build().map(|state| Self(state.into())).map_err(io::Error::other)
    }

    /// This end's message.
    pub fn write(&mut self) -> io::Result<[u8; Self::MESSAGE_BYTES]> {
        let mut message = [0; Self::MESSAGE_BYTES];
        self.0.write_message(&[], &mut message).map_err(io::Error::other)?;
        Ok(message)
    }

    /// Takes the other end's.
    pub fn read(&mut self, message: &[u8; Self::MESSAGE_BYTES]) -> Result<(), Tampered> {
        self.0.read_message(message, &mut [0; TAG_BYTES]).map(drop).map_err(|_| Tampered)
    }

    /// The connection's cipher, once both messages have passed.
    pub fn finish(self) -> io::Result<Cipher> {
        let keys = self.0.into_stateless_transport_mode().map_err(io::Error::other)?;
        let keys = Arc::new(RwLock::new(keys));
        let encryptor = Encryptor { keys: keys.clone(), nonce: 0 };
        Ok((encryptor, Decryptor { keys, nonce: 0, spare: Vec::new(), has_failed: false }))
    }
}

/// The two directions of an encrypted connection. Neither can be cloned, so no nonce is used twice.
pub type Cipher = (Encryptor, Decryptor);

/// Only a change of key takes the lock for writing.
type Keys = Arc<RwLock<StatelessTransportState>>;

/// Encrypts what one end sends. Its records must all arrive, in order.
#[derive(Debug)]
pub struct Encryptor {
    keys: Keys,
    nonce: u64,
}

impl Encryptor {
    /// Fills the first [`encrypted_len`] bytes of `into`, and says how many those are.
    pub fn encrypt(&mut self, plaintext: &[u8], into: &mut [u8]) -> usize {
        let mut filled = 0;
        for record in plaintext.chunks(RECORD_BYTES) {
            filled += (self.keys.read().unwrap_or_else(PoisonError::into_inner))
                .write_message(self.nonce, record, &mut into[filled..])
                .expect("a record fits a Noise message, and the caller has space for it");
            self.nonce += 1;
            if self.nonce.is_multiple_of(RECORDS_PER_KEY) {
                self.keys.write().unwrap_or_else(PoisonError::into_inner).rekey_outgoing();
            }
        }
        filled
    }
}

/// Decrypts what one end receives. After one error it gives only errors.
pub struct Decryptor {
    keys: Keys,
    nonce: u64,
    /// For a record whose place has no space for its tag, where `snow` would allocate.
    spare: Vec<u8>,
    has_failed: bool,
}

impl Decryptor {
    /// Decrypts whole records to the start of `into`, which has space for their plaintext. It may
    /// overwrite the rest of `into` too.
    pub fn decrypt(&mut self, records: &[u8], into: &mut [u8]) -> Result<(), Tampered> {
        for (index, record) in records.chunks(RECORD_BYTES + TAG_BYTES).enumerate() {
            self.has_failed = self.has_failed
                || self.decrypt_record(record, &mut into[index * RECORD_BYTES..]).is_err();
        }
        if self.has_failed { Err(Tampered) } else { Ok(()) }
    }

    fn decrypt_record(&mut self, record: &[u8], into: &mut [u8]) -> Result<(), snow::Error> {
        let keys = self.keys.read().unwrap_or_else(PoisonError::into_inner);
        if into.len() >= record.len() {
            keys.read_message(self.nonce, record, into)?;
        } else {
            self.spare.resize(self.spare.len().max(record.len()), 0);
            let len = keys.read_message(self.nonce, record, &mut self.spare)?;
            into[..len].copy_from_slice(&self.spare[..len]);
        }
        drop(keys);
        self.nonce += 1;
        if self.nonce.is_multiple_of(RECORDS_PER_KEY) {
            self.keys.write().unwrap_or_else(PoisonError::into_inner).rekey_incoming();
        }
        Ok(())
    }
}

impl fmt::Debug for Decryptor {
    /// Plaintext stays out of logs.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decryptor").field("nonce", &self.nonce).finish_non_exhaustive()
    }
}

/// `ring`'s cipher and hash, `curve25519-dalek`'s key agreement, and the library's own source of
/// random bytes, which keeps no descriptor open in a sandbox.
struct Primitives;

impl CryptoResolver for Primitives {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        Some(Box::new(Self))
    }

    fn resolve_dh(&self, choice: &DHChoice) -> Option<Box<dyn Dh>> {
        DefaultResolver.resolve_dh(choice)
    }

    fn resolve_hash(&self, choice: &HashChoice) -> Option<Box<dyn Hash>> {
        RingResolver.resolve_hash(choice)
    }

    fn resolve_cipher(&self, choice: &CipherChoice) -> Option<Box<dyn types::Cipher>> {
        RingResolver.resolve_cipher(choice)
    }
}

impl Random for Primitives {
    fn try_fill_bytes(&mut self, into: &mut [u8]) -> Result<(), snow::Error> {
        for part in into.chunks_mut(32) {
            let random = anyccl_os::random::<32>().map_err(|_| snow::Error::Rng)?;
            part.copy_from_slice(&random[..part.len()]);
        }
        Ok(())
    }
}

/// The ciphers of both ends of a connection, the dialer's first, for a test that plays both.
#[doc(hidden)]
pub fn cipher_pair() -> io::Result<[Cipher; 2]> {
    let end = |has_dialed| KeyExchange::new(&[0; 32], &[], has_dialed);
    let (mut dialer, mut acceptor) = (end(true)?, end(false)?);
    acceptor.read(&dialer.write()?).map_err(io::Error::other)?;
    dialer.read(&acceptor.write()?).map_err(io::Error::other)?;
    Ok([dialer.finish()?, acceptor.finish()?])
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn encrypted(encryptor: &mut Encryptor, plaintext: &[u8]) -> Vec<u8> {
        let mut records = vec![0; encrypted_len(plaintext.len())];
        assert_eq!(encryptor.encrypt(plaintext, &mut records), records.len());
        records
    }

    #[test]
    fn no_two_records_are_alike_in_any_direction_connection_or_key() {
        let mut seen = HashSet::new();
        for [(a, from_b), (b, from_a)] in [(); 2].map(|()| cipher_pair().unwrap()) {
            for (mut encryptor, mut decryptor) in [(a, from_a), (b, from_b)] {
                for _ in 0..3 * RECORDS_PER_KEY {
                    let (record, mut plaintext) = (encrypted(&mut encryptor, &[7; 16]), [0; 16]);
                    decryptor.decrypt(&record, &mut plaintext).unwrap();
                    assert!(plaintext == [7; 16] && seen.insert(record[..16].to_vec()));
                }
            }
        }
    }

    #[test]
    fn a_key_is_given_up_after_its_share_of_records() {
        let [(mut encryptor, _), (_, mut decryptor)] = cipher_pair().unwrap();
        (0..RECORDS_PER_KEY).for_each(|_| drop(encrypted(&mut encryptor, b"x")));
        decryptor.nonce = RECORDS_PER_KEY;
        assert_eq!(decryptor.decrypt(&encrypted(&mut encryptor, b"x"), &mut [0]), Err(Tampered));
    }

    #[test]
    fn a_record_out_of_turn_fails_and_so_does_all_that_follows() {
        let [(mut encryptor, _), (_, mut decryptor)] = cipher_pair().unwrap();
        let [first, second] = [b"1", b"2"].map(|it| encrypted(&mut encryptor, it));
        assert_eq!(decryptor.decrypt(&second, &mut [0]), Err(Tampered));
        assert_eq!(decryptor.decrypt(&first, &mut [0]), Err(Tampered));
    }
}
