//! Waiting for several ranks to join at once.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use anyccl::{Communicator, Config, Joining};

use crate::communicator::anycclComm_t;
use crate::failure::Result;
use crate::pointers::Out;
use crate::store::Loan;

/// A rank on its way into a communicator. Dropping it withdraws the rank.
pub struct Join {
    joining: Joining,
    joined: Option<Communicator>,
    out: Out<anycclComm_t>,
    _loan: Option<Loan>,
}

impl Join {
    /// Fails at once if the rank's own settings are wrong.
    pub fn start(config: &Config, loan: Option<Loan>, out: Out<anycclComm_t>) -> Result<Self> {
        let mut join = Self { joining: config.connect_async(), joined: None, out, _loan: loan };
        join.advance(Waker::noop())?;
        Ok(join)
    }

    fn advance(&mut self, waker: &Waker) -> Result<()> {
        if self.joined.is_none()
            && let Poll::Ready(outcome) =
                Pin::new(&mut self.joining).poll(&mut Context::from_waker(waker))
        {
            self.joined = Some(outcome?);
        }
        Ok(())
    }
}

/// Waits until all have joined or any has failed, since the rest may be waiting for that one.
pub fn finish_all(joins: &mut [Join]) -> Result<Vec<(&Out<anycclComm_t>, Communicator)>> {
    if joins.is_empty() {
        return Ok(Vec::new());
    }
    anyccl::block_on(poll_fn(|context| -> Poll<Result<()>> {
        joins.iter_mut().try_for_each(|join| join.advance(context.waker()))?;
        if joins.iter().all(|join| join.joined.is_some()) {
            Poll::Ready(Ok(()))
        } else {
            Poll::Pending
        }
    }))?;
    Ok(joins.iter_mut().filter_map(|join| Some((&join.out, join.joined.take()?))).collect())
}
