//! Running what a group has listed.

use std::panic::resume_unwind;
use std::thread;
use std::time::Duration;

use anyccl::{Communicator, Config};
use anyccl_os::with_signals_blocked;

use super::calls::Calls;
use super::joining;
use super::joining::Join;
use super::local::LocalReduction;
use crate::communicator::{anycclComm, anycclComm_t};
use crate::failure::{Failure, Result};
use crate::handle::Lease;
use crate::pointers::Out;

#[derive(Default)]
pub struct Batch {
    pub splits: Vec<Split>,
    pub calls: Option<Box<Calls>>,
    pub local_reductions: Vec<LocalReduction>,
    pub joins: Vec<Join>,
}

/// A split or a shrink.
pub struct Split {
    pub parent: Lease<anycclComm>,
    pub cut: Cut,
    pub config: Config,
    pub out: Out<anycclComm_t>,
}

/// Which of a parent's ranks go into the new communicator.
pub enum Cut {
    ByColor { color: Option<u32>, key: i32 },
    Without { exclude: Vec<usize>, abort_first: bool },
}

impl Cut {
    fn make(&self, parent: &Communicator, config: &Config) -> anyccl::Result<Option<Communicator>> {
        match self {
            &Self::ByColor { color, key } => parent.split_with(color, key, config),
            Self::Without { exclude, abort_first } => {
                if *abort_first {
                    parent.abort();
                }
                parent.shrink_with(exclude, config).map(Some)
            }
        }
    }

    /// Keeps the other ranks from waiting for this one.
    fn forgo(&self, parent: &Communicator) {
        match self {
            Self::ByColor { .. } => parent.abort(),
            Self::Without { .. } => drop(parent.shrink(&[parent.rank()])),
        }
    }
}

impl Batch {
    pub fn estimate(&self) -> Result<Duration> {
        self.calls.as_deref().map_or(Ok(Duration::ZERO), Calls::estimate)
    }

    /// Makes none of the calls, and tells the ranks that wait for a join why.
    pub fn refuse(mut self, failure: Failure) -> Result<()> {
        joining::fail_all(&mut self.joins, &failure);
        Err(failure)
    }

    /// Hands out the new communicators only if everything succeeds, except those of shrinks.
    #[inline]
    pub fn run(&mut self) -> Result<()> {
        if self.splits.is_empty() && self.joins.is_empty() {
            self.run_calls()
        } else {
            self.run_all()
        }
    }

    fn run_all(&mut self) -> Result<()> {
        let splits = std::mem::take(&mut self.splits);
        let mut made = run_splits(&splits)
            .and_then(|made| self.run_calls().map(|()| made))
            .inspect_err(|failure| joining::fail_all(&mut self.joins, failure))?;
        // Last, because joins progress by themselves, and a peer may join only after its calls.
        made.extend(joining::finish_all(&mut self.joins)?);
        for (out, comm) in made {
            out.set(anycclComm::open(comm));
        }
        Ok(())
    }

    fn run_calls(&mut self) -> Result<()> {
        self.calls.as_deref_mut().map_or(Ok(()), Calls::run)?;
        self.local_reductions.iter().try_for_each(LocalReduction::queue)
    }
}

/// A split blocks, and the parents may be ranks that wait for each other, so each gets a thread.
fn run_splits<'a>(splits: &'a [Split]) -> Result<Vec<(&'a Out<anycclComm_t>, Communicator)>> {
    let mut by_parent: Vec<Vec<&Split>> = Vec::new();
    for split in splits {
        let is_sibling =
            |listed: &&mut Vec<&Split>| std::ptr::eq(&*listed[0].parent, &*split.parent);
        match by_parent.iter_mut().find(is_sibling) {
            Some(siblings) => siblings.push(split),
            None => by_parent.push(vec![split]),
        }
    }
    let Some((ours, others)) = by_parent.split_first() else { return Ok(Vec::new()) };
    let children = thread::scope(|threads| {
        let start = |siblings: &Vec<&'a Split>| {
            let builder = thread::Builder::new().name("anyccl-split".into());
            with_signals_blocked(|| builder.spawn_scoped(threads, splitter(siblings))).map_err(
                |error| {
                    siblings.iter().for_each(|split| split.cut.forgo(&split.parent.inner));
                    vec![
                        anyccl::Error::System(format!("cannot start a thread: {error}"));
                        siblings.len()
                    ]
                },
            )
        };
        let running: Vec<_> = others.iter().map(start).collect();
        let mut children = splitter(ours)();
        for thread in running {
            match thread {
                Ok(thread) => children.extend(thread.join().unwrap_or_else(|it| resume_unwind(it))),
                Err(errors) => children.extend(errors.into_iter().map(Err)),
            }
        }
        children
    });
    let (mut made, mut first_error) = (Vec::new(), None);
    for (split, child) in by_parent.into_iter().flatten().zip(children) {
        match (child, &split.cut) {
            // The other survivors count on it, even if a peer has excluded another of this group's.
            (Ok(Some(child)), Cut::Without { .. }) => split.out.set(anycclComm::open(child)),
            (Ok(child), _) => made.extend(child.map(|child| (&split.out, child))),
            (Err(error), _) => first_error = first_error.or(Some(error)),
        }
    }
    first_error.map_or(Ok(made), |error| Err(error.into()))
}

/// The work of one parent's splits, in order, in a form that another thread can run.
fn splitter<'a>(
    siblings: &[&'a Split],
) -> impl FnOnce() -> Vec<anyccl::Result<Option<Communicator>>> + Send + use<'a> {
    let parent = &siblings[0].parent.inner;
    let cuts: Vec<_> = siblings.iter().map(|split| (&split.cut, &split.config)).collect();
    move || cuts.into_iter().map(|(cut, config)| cut.make(parent, config)).collect()
}
