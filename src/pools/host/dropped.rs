//! The blocks of copies that were dropped in flight, from the drop until they are free again.

use std::mem;

use crate::base::sizes::MIB;
use crate::cuda::{
    driver::Fault,
    order::{Marker, Position, Probe, Queues},
};
use crate::heap::carve::Block;

/// While free runs last, dropped copies are collected once they add up to this many bytes or this
/// many copies. One question to the driver then answers for all of them.
const COLLECT_BYTES: usize = MIB;
const COLLECT_COPIES: usize = 128;

/// A block that comes back once all of its markers have been reached.
pub(super) struct Dropped {
    pub(super) block: Block,
    pub(super) marker: Marker,
    pub(super) more: Vec<Marker>,
}

impl Probe for Dropped {
    type Unknown = Fault;

    fn position(&self) -> Position {
        self.marker.position
    }

    fn probe(&self) -> Result<bool, Fault> {
        self.marker.event.get().is_done()
    }
}

/// The copies dropped since the last collection.
#[derive(Default)]
pub(super) struct Inbox {
    copies: Vec<Dropped>,
    bytes: usize,
    /// How many streams had a copy pending after the last collection.
    pub(super) streams: usize,
}

impl Inbox {
    #[inline]
    pub(super) fn push(&mut self, dropped: Dropped) {
        self.bytes += dropped.block.size();
        self.copies.push(dropped);
    }

    pub(super) fn take(&mut self) -> Vec<Dropped> {
        let unused = Vec::with_capacity(self.copies.len());
        self.bytes = 0;
        mem::replace(&mut self.copies, unused)
    }

    /// A collection asks about every stream, so more streams make it rarer.
    #[inline]
    pub(super) fn collection_is_due(&self) -> bool {
        self.copies.len() > self.streams / 2
            && (self.bytes >= COLLECT_BYTES || self.copies.len() >= COLLECT_COPIES)
    }
}

type Ended = (Block, Result<(), Fault>);

/// Asks about the copies in `copies` and about those that are new. It takes out the blocks of the copies
/// that have ended, or whose end is lost, and their markers. Unless `exact`, a few may stay.
pub(super) fn take_ended(
    copies: &mut Queues<Dropped>,
    mut to_ask: Vec<Dropped>,
    exact: bool,
) -> (Vec<Ended>, Vec<Marker>) {
    let (mut ended, mut markers) =
        (Vec::with_capacity(to_ask.len()), Vec::with_capacity(to_ask.len()));
    loop {
        to_ask.drain(..).for_each(|dropped| copies.push(dropped));
        copies.take_ended(exact, |mut dropped, result| match (result, dropped.more.pop()) {
            (Ok(()), Some(next)) => {
                markers.push(mem::replace(&mut dropped.marker, next));
                to_ask.push(dropped);
            }
            _ => {
                ended.push((dropped.block, result));
                markers.push(dropped.marker);
            }
        });
        if to_ask.is_empty() {
            return (ended, markers);
        }
    }
}
