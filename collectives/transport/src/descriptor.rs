//! Bytes on a socket, with a descriptor beside them.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::retry_on_intr;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

const SPACE: [MaybeUninit<u8>; rustix::cmsg_space!(ScmRights(1))] = [MaybeUninit::uninit(); _];

/// A host program may not have ignored SIGPIPE.
pub const SEND_FLAGS: SendFlags = SendFlags::NOSIGNAL.union(SendFlags::DONTWAIT);

/// Sends what fits without waiting, and says how much that was.
pub fn send(socket: impl AsFd, bytes: &[u8], passed: Option<BorrowedFd<'_>>) -> io::Result<usize> {
    let mut space = SPACE;
    let mut control = SendAncillaryBuffer::new(&mut space);
    if passed.is_some() {
        control.push(SendAncillaryMessage::ScmRights(passed.as_slice()));
    }
    Ok(retry_on_intr(|| net::sendmsg(&socket, &[IoSlice::new(bytes)], &mut control, SEND_FLAGS))?)
}

/// Reads what is there without waiting. `take` gets each descriptor, or `None` for one that this process
/// had no room for.
pub fn receive(
    socket: impl AsFd,
    into: &mut [u8],
    mut take: impl FnMut(Option<OwnedFd>),
) -> io::Result<usize> {
    let mut space = SPACE;
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let (mut into, flags) =
        ([IoSliceMut::new(into)], RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC);
    let received = retry_on_intr(|| net::recvmsg(&socket, &mut into, &mut control, flags))?;
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(descriptors) = message {
            descriptors.map(Some).for_each(&mut take);
        }
    }
    if received.flags.contains(ReturnFlags::CTRUNC) {
        take(None);
    }
    Ok(received.bytes)
}
