//! The ways of making raw calls on buffers that the rig has placed.

use anyccl::{Collective, Communicator, DataType, raw};

use crate::problem::{Attempt, ensure};
use crate::rig::{Content, Image, Place, Rig, linger};
use crate::seed::Seed;

anyccl::hal::keywords! {
    /// How a call is made.
    pub enum Mode ("mode") {
        Blocking = "blocking",
        /// On a stream, between the copies that fill and read its buffers.
        Stream = "stream",
        /// The same, while the stream is held from before the first copy.
        Held = "held_stream",
    }
}

anyccl::hal::keywords! {
    /// Where a call's buffers live.
    pub enum Memory ("memory") {
        Device = "device",
        Host = "host",
        /// The input in one and the output in the other, and the other way round on the next rank.
        Mixed = "mixed_memory",
    }
}

impl Memory {
    /// The places of the input and the output.
    pub fn places(self, rank: usize) -> (Place, Place) {
        match self {
            Self::Device => (Place::Device, Place::Device),
            Self::Host => (Place::Host, Place::Host),
            Self::Mixed if rank.is_multiple_of(2) => (Place::Host, Place::Device),
            Self::Mixed => (Place::Device, Place::Host),
        }
    }
}

/// A call whose buffers are the rig's, on its communicator.
pub type Staged<'a> = (&'a Communicator, raw::Call<'static>);

impl Mode {
    /// Makes the calls that `stage` prepares: one alone, or several as a group.
    pub fn run<'a>(
        self,
        rig: &mut Rig,
        stage: impl FnOnce(&mut Rig) -> Attempt<Vec<Staged<'a>>>,
    ) -> Attempt {
        let gate = (self == Self::Held).then(|| rig.gate(rig.stream.handle())).transpose()?;
        let calls = stage(rig)?;
        if self == Self::Blocking {
            rig.settle()?;
        }
        let stream = (self != Self::Blocking).then_some(&rig.stream);
        if let [(comm, call)] = &calls[..] {
            // SAFETY: the rig keeps the buffers until the call has ended, and reads them only then.
            unsafe { comm.submit(call, stream) }?;
        } else {
            let mut group = raw::Group::new();
            calls.iter().try_for_each(|(comm, call)| group.add(comm, call.clone(), stream))?;
            // SAFETY: as above, and each call has buffers of its own.
            unsafe { group.submit() }?;
        }
        rig.fetch()?;
        if let Some(gate) = gate {
            linger();
            ensure!(!rig.stream.is_idle()?, "the stream is idle, though it is held");
            gate.open();
        }
        Ok(())
    }
}

/// One point-to-point message, as both of its ends see it.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub data_type: DataType,
    pub count: usize,
    pub memory: Memory,
    /// Tells apart the messages between two ranks.
    pub tag: usize,
}

impl Message {
    pub fn bytes(count: usize, tag: usize) -> Self {
        Self { data_type: DataType::U8, count, memory: Memory::Device, tag }
    }

    pub fn send<'a>(self, rig: &mut Rig, comm: &'a Communicator, to: usize) -> Attempt<Staged<'a>> {
        let mut image = self.image(rig, &format!("message {} to rank {to}", self.tag));
        image.input(0, self.count, &self.content(rig.seed, comm.rank(), to));
        let mut call = raw::Call::new(Collective::Send, self.data_type, self.count);
        (call.send, call.root) = (rig.place(image, self.memory.places(comm.rank()).0)?.ptr(), to);
        Ok((comm, call))
    }

    pub fn recv<'a>(
        self,
        rig: &mut Rig,
        comm: &'a Communicator,
        from: usize,
    ) -> Attempt<Staged<'a>> {
        let mut image = self.image(rig, &format!("message {} from rank {from}", self.tag));
        image.output(0, self.count, Some(&self.content(rig.seed, from, comm.rank())));
        let mut call = raw::Call::new(Collective::Recv, self.data_type, self.count);
        (call.recv, call.root) = (rig.place(image, self.memory.places(comm.rank()).1)?.ptr(), from);
        Ok((comm, call))
    }

    fn image(self, rig: &Rig, name: &str) -> Image {
        let seed = rig.own_seed();
        Image::new(name, self.data_type, self.count, seed.rng().usize(..4), seed)
    }

    fn content(self, seed: Seed, from: usize, to: usize) -> Content {
        Content::random(seed.nth(self.tag).nth(from).nth(to), self.count * self.data_type.size())
    }
}

/// The ranks before and after this one, in a ring.
pub fn neighbours(comm: &Communicator) -> (usize, usize) {
    ((comm.rank() + comm.size() - 1) % comm.size(), (comm.rank() + 1) % comm.size())
}
