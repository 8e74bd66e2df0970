//! A checked call, as one of several that are made together.

use crate::call::Call;
use crate::call::check::Checked;
use crate::{Communicator, Error, Result, Stream};

#[derive(Debug)]
pub struct Member<'a> {
    pub comm: &'a Communicator,
    pub call: Call<'a>,
    pub checked: Checked,
    pub stream: Option<&'a Stream>,
}

impl<'a> Member<'a> {
    pub fn new(comm: &'a Communicator, call: Call<'a>, stream: Option<&'a Stream>) -> Result<Self> {
        let checked = comm.core.check(&call)?;
        stream.map_or(Ok(()), |stream| Error::unless_at_home(stream.origin))?;
        Ok(Self { comm, call, checked, stream })
    }
}
