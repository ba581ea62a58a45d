//! The blocks that are out with producers. It is private to the consumer, so no state that a killed
//! process could leave half changed is shared.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
    mem,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::Token;
use crate::base::error::{Error, Result};
use crate::pools::host::Lease;

/// Tokens that a killed producer had sent stay valid for at least this long, even in a full pool.
const GRACE: Duration = Duration::from_secs(1);

/// What is known of one producer.
#[derive(Default)]
pub(super) struct Peer {
    pub(super) pid: OnceLock<u64>,
    /// When it was found to be gone, with no sign that it left by choice.
    pub(super) killed: OnceLock<Instant>,
}

struct Entry {
    lease: Lease<u8>,
    peer: Arc<Peer>,
    /// Whether the producer may still be writing the block.
    is_filling: bool,
}

#[derive(Default)]
struct State {
    /// By generation.
    entries: BTreeMap<u64, Entry>,
    last_generation: u64,
    is_closed: bool,
}

/// Leases are dropped outside its lock.
#[derive(Default)]
pub(super) struct Ledger {
    state: Mutex<State>,
    secrets: RandomState,
}

impl Ledger {
    /// Records a block as a producer's, and returns its generation and secret, unless the consumer is gone.
    pub(super) fn lend(&self, lease: Lease<u8>, peer: &Arc<Peer>) -> Option<(u64, u64)> {
        let mut state = self.state.lock();
        if state.is_closed {
            return None;
        }
        state.last_generation += 1;
        let generation = state.last_generation;
        state.entries.insert(generation, Entry { lease, peer: Arc::clone(peer), is_filling: true });
        Some((generation, self.secrets.hash_one(generation)))
    }

    /// Notes that the producer has finished with a block, with or without making a token for it.
    /// Tokens travel by another route than this message, so the token may have been redeemed
    /// already.
    pub(super) fn let_go(&self, generation: u64, peer: &Arc<Peer>, has_token: bool) {
        let mut state = self.state.lock();
        let is_wanted = has_token && !state.is_closed;
        let Some(entry) =
            state.entries.get_mut(&generation).filter(|entry| Arc::ptr_eq(&entry.peer, peer))
        else {
            return;
        };
        entry.is_filling = false;
        let unwanted = if is_wanted { None } else { state.entries.remove(&generation) };
        drop((state, unwanted));
    }

    pub(super) fn redeem(&self, token: Token) -> Result<Lease<u8>> {
        let Token { generation, bytes, .. } = token;
        if token != Token::new(generation, bytes, self.secrets.hash_one(generation)) {
            return Err(Error::invalid("the token is damaged, or was made for another consumer"));
        }
        let entry = self.state.lock().entries.remove(&generation);
        let stale = || {
            Error::invalid(format!(
                "the token of generation {generation} is stale: it was redeemed before, or its \
                 producer was killed or revoked and the block was taken back"
            ))
        };
        let mut lease = entry.ok_or_else(stale)?.lease;
        lease.truncate(bytes as usize);
        Ok(lease)
    }

    /// Frees the blocks that a producer was filling. One that may not be gone could still write them, so
    /// they leak instead.
    pub(super) fn disconnect(&self, peer: &Arc<Peer>, is_gone: bool) {
        let filling = self.take(|entry| entry.is_filling && Arc::ptr_eq(&entry.peer, peer));
        if !is_gone {
            filling.into_iter().for_each(mem::forget);
        }
    }

    /// Frees the blocks whose tokens may have died with their producers.
    pub(super) fn revoke_killed(&self) {
        let is_lost = |peer: &Peer| peer.killed.get().is_some_and(|when| when.elapsed() >= GRACE);
        self.take(|entry| !entry.is_filling && is_lost(&entry.peer));
    }

    /// Frees the blocks that a process has made tokens for.
    pub(super) fn revoke(&self, pid: u32) -> usize {
        self.take(|entry| !entry.is_filling && entry.peer.pid.get() == Some(&pid.into())).len()
    }

    /// From now on nothing is lent, and a block is freed as soon as its producer lets go.
    pub(super) fn close(&self) {
        self.state.lock().is_closed = true;
        self.take(|entry| !entry.is_filling);
    }

    pub(super) fn is_closed(&self) -> bool {
        self.state.lock().is_closed
    }

    pub(super) fn is_filling(&self, peer: &Arc<Peer>) -> bool {
        self.has(|entry| entry.is_filling && Arc::ptr_eq(&entry.peer, peer))
    }

    /// Whether any token of this producer's is still to be redeemed.
    pub(super) fn has_tokens(&self, peer: &Arc<Peer>) -> bool {
        self.has(|entry| !entry.is_filling && Arc::ptr_eq(&entry.peer, peer))
    }

    fn has(&self, is_chosen: impl Fn(&Entry) -> bool) -> bool {
        self.state.lock().entries.values().any(is_chosen)
    }

    fn take(&self, is_chosen: impl Fn(&Entry) -> bool) -> Vec<(u64, Entry)> {
        self.state.lock().entries.extract_if(.., |_, entry| is_chosen(entry)).collect()
    }
}
