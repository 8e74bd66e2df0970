//! Each side of a new connection proves that it knows a key, before anything else is parsed.
//!
//! Both send a greeting with a fresh challenge, and say whether they ask for encryption. If either
//! does, the proofs are the two messages of a key exchange, and otherwise they are HMACs. The dialer
//! answers first, so that a stranger gets nothing with which to guess the secret.

use std::io;
use std::io::ErrorKind;
use std::time::Duration;

use anyccl_os::random;
use anyccl_transport::KeyExchange;
use hmac::{Hmac, Mac};
use sha2::Sha256;

use super::socket::{Socket, is_local_shortage};

const MAGIC: &[u8; 6] = b"anyccl";
/// The form of the handshake and of the bootstrap's messages, which outlasts changes of the
/// protocol.
const GREETING: u16 = 6;

/// How often a dialer that is cut off starts again, after ever longer pauses.
const REDIALS: u32 = 12;

/// Whether its sender asks for encryption, and then a challenge.
type Offer = [u8; 1 + 16];
/// An HMAC is padded to this, so that ends which differ on the method fail and do not wait.
type Proof = [u8; KeyExchange::MESSAGE_BYTES];
const HMAC_BYTES: usize = 32;
/// Sent in place of the acceptor's proof.
const REJECTION: Proof = [0; _];

#[derive(Clone)]
pub struct Key(Hmac<Sha256>);

impl Key {
    pub fn new(secret: &[u8]) -> Self {
        Self(Hmac::new_from_slice(secret).expect("HMAC takes a key of any length"))
    }

    /// A key for one purpose, which is useless for any other.
    pub fn derive(&self, purpose: &[u8]) -> Self {
        Self::new(
            &self.0.clone().chain_update(b"key").chain_update(purpose).finalize().into_bytes(),
        )
    }

    /// A number that only those with the key can know, and that does not give it away.
    pub fn number(&self) -> u64 {
        let digest = self.0.clone().chain_update(b"number").finalize().into_bytes();
        u64::from_le_bytes(std::array::from_fn(|index| digest[index]))
    }

    fn for_noise(&self) -> [u8; 32] {
        self.0.clone().chain_update(b"noise").finalize().into_bytes().into()
    }
}

#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error("it is not anyccl that listens there")]
    Unrecognized,
    #[error("its handshake has version {0}, but this rank's has {GREETING}")]
    Protocol(u16),
    #[error("it has a different secret")]
    Secret,
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl HandshakeError {
    /// Whether the listener's host has said that it is not there. Silence, or a broken route, says
    /// nothing of the kind.
    pub fn means_gone(&self) -> bool {
        use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
        match self {
            Self::Io(error) => matches!(
                error.kind(),
                ConnectionRefused | ConnectionReset | BrokenPipe | UnexpectedEof
            ),
            // Something else has the port now.
            Self::Unrecognized | Self::Protocol(_) | Self::Secret => true,
        }
    }

    pub fn is_local_shortage(&self) -> bool {
        matches!(self, Self::Io(error) if is_local_shortage(error))
    }
}

/// A crowded [acceptor](super::acceptor) cuts off those that it has not got to know, so this tries
/// again. With nobody there any more, that fails at once.
pub async fn as_dialer(
    socket: &mut Socket,
    key: &Key,
    encrypts: bool,
) -> Result<(), HandshakeError> {
    const CUT_OFF: [ErrorKind; 3] =
        [ErrorKind::UnexpectedEof, ErrorKind::ConnectionReset, ErrorKind::BrokenPipe];
    for redial in 0..REDIALS {
        match dial(socket, key, encrypts).await {
            Err(HandshakeError::Io(error)) if CUT_OFF.contains(&error.kind()) => {}
            outcome => return outcome,
        }
        tokio::time::sleep(Duration::from_micros(500 << redial)).await;
        socket.redial().await?;
    }
    dial(socket, key, encrypts).await
}

/// One attempt.
pub async fn dial(socket: &mut Socket, key: &Key, encrypts: bool) -> Result<(), HandshakeError> {
    let mut method = Method::agree(socket, key, encrypts, Role::Dialer).await?;
    socket.write(&method.prove(Role::Dialer)?, None).await?;
    let mut proof = REJECTION;
    socket.read(&mut proof).await?;
    method.verify(Role::Acceptor, &proof)?;
    method.finish(socket)
}

pub async fn as_acceptor(
    socket: &mut Socket,
    key: &Key,
    encrypts: bool,
) -> Result<(), HandshakeError> {
    let mut method = Method::agree(socket, key, encrypts, Role::Acceptor).await?;
    let mut proof = REJECTION;
    socket.read(&mut proof).await?;
    if let Err(error) = method.verify(Role::Dialer, &proof) {
        socket.write(&REJECTION, None).await?;
        return Err(error);
    }
    socket.write(&method.prove(Role::Acceptor)?, None).await?;
    method.finish(socket)
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Dialer,
    Acceptor,
}

/// How the two ends prove the key. Either way, a proof covers both greetings.
enum Method {
    Hmac(Box<Hmac<Sha256>>),
    Noise(KeyExchange),
}

impl Method {
    /// Exchanges greetings. An end that asks for encryption has it whatever it hears, so nobody in
    /// between can turn it off.
    async fn agree(
        socket: &mut Socket,
        key: &Key,
        encrypts: bool,
        role: Role,
    ) -> Result<Self, HandshakeError> {
        let encrypts = encrypts && !socket.is_unix();
        let mut ours: Offer = random()?;
        ours[0] = encrypts.into();
        let theirs = greet(socket, &ours).await?;
        let offers = if role == Role::Dialer { [ours, theirs] } else { [theirs, ours] };
        let greetings = [&MAGIC[..], &GREETING.to_le_bytes(), offers.as_flattened()].concat();
        Ok(match encrypts || theirs[0] != 0 {
            true => {
                Self::Noise(KeyExchange::new(&key.for_noise(), &greetings, role == Role::Dialer)?)
            }
            false => Self::Hmac(key.0.clone().chain_update(greetings).into()),
        })
    }

    fn prove(&mut self, role: Role) -> io::Result<Proof> {
        match self {
            Self::Hmac(mac) => {
                let mut proof = REJECTION;
                let digest = Hmac::clone(mac).chain_update([role as u8]).finalize().into_bytes();
                proof[..HMAC_BYTES].copy_from_slice(&digest);
                Ok(proof)
            }
            Self::Noise(exchange) => exchange.write(),
        }
    }

    fn verify(&mut self, role: Role, proof: &Proof) -> Result<(), HandshakeError> {
        let is_right = match self {
            Self::Hmac(mac) => Hmac::clone(mac)
                .chain_update([role as u8])
                .verify_slice(&proof[..HMAC_BYTES])
                .is_ok(),
            Self::Noise(exchange) => exchange.read(proof).is_ok(),
        };
        is_right.then_some(()).ok_or(HandshakeError::Secret)
    }

    fn finish(self, socket: &mut Socket) -> Result<(), HandshakeError> {
        if let Self::Noise(exchange) = self {
            socket.encrypt_with(exchange.finish()?);
        }
        Ok(())
    }
}

/// Gives the other end's offer.
async fn greet(socket: &mut Socket, ours: &Offer) -> Result<Offer, HandshakeError> {
    socket.write(&[&MAGIC[..], &GREETING.to_le_bytes(), ours].concat(), None).await?;
    let (mut magic, mut protocol, mut theirs) = ([0; 6], [0; 2], Offer::default());
    socket.read(&mut magic).await?;
    if magic != *MAGIC {
        return Err(HandshakeError::Unrecognized);
    }
    socket.read(&mut protocol).await?;
    match u16::from_le_bytes(protocol) {
        GREETING => Ok(socket.read(&mut theirs).await.map(|()| theirs)?),
        other => Err(HandshakeError::Protocol(other)),
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;
    use crate::net::socket::{is_tampered, pair};

    fn tcp_pair() -> (Socket, Socket) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let dialed = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        (
            Socket::new(dialed.into()).unwrap(),
            Socket::new(listener.accept().unwrap().0.into()).unwrap(),
        )
    }

    /// Passes on `len` bytes, with the lowest bit of one flipped, and gives them.
    async fn relay(from: &mut Socket, to: &Socket, len: usize, flip: Option<usize>) -> Vec<u8> {
        let mut bytes = vec![0; len];
        from.read(&mut bytes).await.unwrap();
        flip.into_iter().for_each(|place| bytes[place] ^= 1);
        to.write(&bytes, None).await.unwrap();
        bytes
    }

    #[tokio::test]
    async fn only_the_same_key_gets_in() {
        let (key, refused) = (Key::new(b"secret"), Err("it has a different secret".to_owned()));
        let others = [
            (key.clone(), Ok(())),
            (Key::new(b"Secret"), refused.clone()),
            (key.derive(b""), refused),
        ];
        for (other, expected) in others {
            for encrypts in [false, true] {
                let (mut a, mut b) = tcp_pair();
                let (a, b) = tokio::join!(
                    dial(&mut a, &key, encrypts),
                    as_acceptor(&mut b, &other, encrypts)
                );
                for outcome in [a, b] {
                    assert_eq!(outcome.map_err(|error| error.to_string()), expected);
                }
            }
        }
    }

    #[tokio::test]
    async fn tcp_is_encrypted_if_either_end_asks() {
        let key = Key::new(b"secret");
        for (is_tcp, asks) in
            [(true, [false; 2]), (true, [true, false]), (true, [false, true]), (false, [true; 2])]
        {
            let (mut a, mut b) = if is_tcp { tcp_pair() } else { pair() };
            tokio::try_join!(dial(&mut a, &key, asks[0]), as_acceptor(&mut b, &key, asks[1]))
                .unwrap();
            let is_clear = b.seal(&"words").unwrap().ends_with(b"words");
            assert_eq!(is_clear, !is_tcp || asks == [false; 2]);
            let text = "0123456789".repeat(100_000);
            let ((), received) =
                tokio::try_join!(a.send(&text, None), b.receive::<String>(1 << 20)).unwrap();
            assert!(received == text);
        }
    }

    #[tokio::test]
    async fn nobody_in_between_turns_encryption_off() {
        const OFFER: usize = MAGIC.len() + 2;
        let key = Key::new(b"secret");
        for asks in [[true, false], [false, true], [true; 2]] {
            let ((mut a, mut near_a), (mut b, mut near_b)) = (tcp_pair(), tcp_pair());
            let meddle = async {
                let len = OFFER + size_of::<Offer>();
                relay(&mut near_a, &near_b, len, asks[0].then_some(OFFER)).await;
                relay(&mut near_b, &near_a, len, asks[1].then_some(OFFER)).await;
                relay(&mut near_a, &near_b, size_of::<Proof>(), None).await;
                relay(&mut near_b, &near_a, size_of::<Proof>(), None).await
            };
            let (a, b, answer) = tokio::join!(
                dial(&mut a, &key, asks[0]),
                as_acceptor(&mut b, &key, asks[1]),
                meddle
            );
            assert!(matches!((a, b), (Err(HandshakeError::Secret), Err(HandshakeError::Secret))));
            assert_eq!(answer, REJECTION);
        }
    }

    #[tokio::test]
    async fn every_flipped_byte_of_a_message_is_an_error_with_no_wait_for_more() {
        let key = Key::new(b"secret");
        for place in 0..4 + 16 + 6 + 16 {
            let (mut a, mut b) = tcp_pair();
            tokio::try_join!(dial(&mut a, &key, true), as_acceptor(&mut b, &key, true)).unwrap();
            let mut bytes = a.seal(&"words").unwrap();
            bytes[place] ^= 1;
            a.write(&bytes, None).await.unwrap();
            assert!(is_tampered(&b.receive::<String>(1000).await.unwrap_err()));
        }
    }

    #[tokio::test]
    async fn another_service_or_protocol_is_named_as_such() {
        for (greeting, expected) in [
            (&b"HTTP/1.1 400 Bad Request"[..], "not anyccl"),
            (&b"anyccl\x09\x000123456789abcdef"[..], "has version 9"),
        ] {
            let (mut a, b) = pair();
            b.write(greeting, None).await.unwrap();
            let error = as_dialer(&mut a, &Key::new(b""), true).await.unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
