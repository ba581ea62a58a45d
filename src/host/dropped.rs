//! The blocks of copies that were dropped in flight, from the drop until they are free again.

use std::mem;

use super::{Core, tier::Host};
use crate::{
    MIB,
    carve::Block,
    central::State,
    driver::Fault,
    flight::{Marker, Position, Probe},
};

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
    streams: usize,
}

impl Inbox {
    /// A collection asks about every stream, so more streams make it rarer.
    #[inline]
    pub(super) fn collection_is_due(&self) -> bool {
        self.copies.len() > self.streams / 2
            && (self.bytes >= COLLECT_BYTES || self.copies.len() >= COLLECT_COPIES)
    }
}

impl State<Host> {
    #[inline]
    pub(super) fn drop_after_copies(&mut self, dropped: Dropped) {
        self.copy_dropped(dropped.block);
        self.tier.inbox.bytes += dropped.block.size();
        self.tier.inbox.copies.push(dropped);
    }
}

impl Core {
    /// Frees the blocks of dropped copies that have ended. Unless `exact`, a few may stay.
    pub(super) fn collect(&self, exact: bool) {
        if !self.lock().has_dropped_copies() {
            return;
        }
        let mut copies = self.tier.copies.lock();
        let mut to_ask = self.with_tier_state(|locked| {
            let inbox = &mut locked.inbox;
            let unused = Vec::with_capacity(inbox.copies.len());
            inbox.bytes = 0;
            mem::replace(&mut inbox.copies, unused)
        });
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
                break;
            }
        }
        for (block, _) in ended.iter().filter(|(_, result)| result.is_ok()) {
            // SAFETY: the block's last copy has ended, and its lease is gone.
            unsafe { self.tier.hygiene.returned(block.range()) };
        }
        // Dropping the markers lets go of their streams, which may call the driver.
        let events: Vec<_> = markers.into_iter().map(|marker| marker.event).collect();
        self.tier.events.give(events);

        // Locked before the queues are let go, so the next collector finds these blocks free.
        let mut state = self.lock();
        state.tier.inbox.streams = copies.streams();
        drop(copies);
        ended.iter().for_each(|&(block, result)| state.copy_ended(block, result));
        drop(state);
        for (block, fault) in ended.iter().filter_map(|(block, r)| Some((block, r.err()?))) {
            tracing::error!(%fault, bytes = block.size(), "a dropped copy's block is written off");
        }
    }
}
