//! When a later request may pass the oldest one that is blocked, the *head*.
//!
//! Strict order deadlocks: a worker that holds a batch may need one more small lease before it
//! lets go. No order starves: small leases can keep a large run from ever forming. So:
//!
//! 1. Requests much smaller than the head pass it, and their blocks are remembered.
//! 2. Once older leases have returned enough that only those blocks could be in the head's way,
//!    nothing passes until they have drained.
//! 3. If nothing that the head waits for comes back for a while, its holders may be queued
//!    themselves, so anything passes. Each drain that ends this way doubles the next wait, so the
//!    head outlasts holders that are merely slow.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use crate::carve::Block;

/// A request passes freely if it is at most this fraction of the head.
const SMALL_DIVISOR: usize = 8;
/// Longer than a copy or a batch normally takes, and short enough to pass for a hiccup.
const FIRST_STALL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Fairness(Option<Head>);

#[derive(PartialEq)]
enum Passing {
    Small,
    None,
    Any,
}

struct Head {
    ticket: u64,
    size: usize,
    passing: Passing,
    /// The blocks that passed, by address, and whether each is now a dropped copy.
    passed: BTreeMap<usize, bool>,
    passed_bytes: usize,
    passed_dropped: usize,
    /// What has happened since the last call of `protect`.
    older_came_back: bool,
    progressed: bool,
    last_progress: Instant,
    stall: Duration,
}

impl Fairness {
    /// Names the head. `spare` is how many bytes of the limit are not taken.
    pub(super) fn protect(&mut self, ticket: u64, size: usize, spare: usize, now: Instant) {
        self.0.take_if(|head| head.ticket != ticket);
        let head = self.0.get_or_insert_with(|| Head {
            ticket,
            size,
            passing: Passing::Small,
            passed: BTreeMap::new(),
            passed_bytes: 0,
            passed_dropped: 0,
            older_came_back: false,
            progressed: false,
            last_progress: now,
            stall: FIRST_STALL,
        });
        if std::mem::take(&mut head.progressed) {
            head.last_progress = now;
        }
        if std::mem::take(&mut head.older_came_back) {
            let within_reach = spare + head.passed_bytes >= size;
            head.passing = if within_reach { Passing::None } else { Passing::Small };
        }
        if head.passing == Passing::None && head.passed.is_empty() {
            head.passing = Passing::Small;
        }
        if now - head.last_progress >= head.stall {
            if head.passing == Passing::None {
                head.stall = head.stall.saturating_mul(2);
                head.passed.clear();
                (head.passed_bytes, head.passed_dropped) = (0, 0);
            }
            head.passing = Passing::Any;
        }
    }

    pub(super) fn clear(&mut self) {
        self.0 = None;
    }

    /// Whether a request older than `ticket` is blocked.
    pub(super) fn is_behind(&self, ticket: u64) -> bool {
        self.0.as_ref().is_some_and(|head| head.ticket < ticket)
    }

    pub(super) fn lets_pass(&self, size: usize) -> bool {
        self.0.as_ref().is_none_or(|head| match head.passing {
            Passing::Small => size <= head.size / SMALL_DIVISOR,
            Passing::None => false,
            Passing::Any => true,
        })
    }

    /// The bytes of dropped copies that can do nothing for `ticket`: they passed it, and more
    /// will follow them.
    pub(super) fn futile_for(&self, ticket: u64) -> usize {
        let head = self.0.as_ref().filter(|head| head.ticket == ticket);
        let open = head.filter(|head| head.passing != Passing::None && !head.older_came_back);
        open.map_or(0, |head| head.passed_dropped)
    }

    pub(super) fn passed(&mut self, block: Block) {
        if let Some(head) = &mut self.0 {
            head.passed.insert(block.addr, false);
            head.passed_bytes += block.size();
        }
    }

    pub(super) fn was_dropped(&mut self, block: Block) {
        if let Some(head) = &mut self.0
            && let Some(dropped) = head.passed.get_mut(&block.addr)
        {
            *dropped = true;
            head.passed_dropped += block.size();
        }
    }

    #[inline]
    pub(super) fn came_back(&mut self, block: Block) {
        let Some(head) = &mut self.0 else { return };
        match head.passed.remove(&block.addr) {
            Some(dropped) => {
                head.passed_bytes -= block.size();
                head.passed_dropped -= if dropped { block.size() } else { 0 };
            }
            None => head.older_came_back = true,
        }
        head.progressed = head.older_came_back || head.passing == Passing::None;
    }
}
