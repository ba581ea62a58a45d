//! The requests that no free run could serve, and their outcomes.

use std::{collections::BTreeMap, task::Waker};

use super::fairness::Fairness;
use crate::{
    Error, Result,
    carve::{Block, Class},
    driver::Fault,
};

/// How far a request will go. Each does all that the ones before it do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Patience {
    Reclaims,
    Grows,
    WaitsForCopies,
    /// Its caller sleeps, and the helper thread acts for it.
    WaitsForHolders,
}

pub(super) struct Request {
    pub(super) class: Class,
    pub(super) patience: Patience,
    pub(super) waker: Option<Waker>,
    /// Why growing for it failed. It then waits only for dropped copies.
    pub(super) failure: Option<Error>,
}

#[derive(Default)]
pub(super) struct Queue {
    pub(super) requests: BTreeMap<u64, Request>,
    pub(super) outcomes: BTreeMap<u64, Result<Block, Failure>>,
    tickets: u64,
    /// No queued request is smaller than this.
    pub(super) smallest: usize,
    /// How many queued requests wait for holders, and how many have a `failure`.
    pub(super) sleepers: usize,
    pub(super) failures: usize,
    /// The request that the pool should grow for next.
    pub(super) grower: Option<u64>,
    pub(super) fairness: Fairness,
    woken: Vec<Waker>,
}

/// An error, or what makes one: naming a fault is a driver call, and so not for under the lock.
pub(super) enum Failure {
    Error(Error),
    Lost(Fault),
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Error {
        match failure {
            Failure::Error(error) => error,
            Failure::Lost(fault) => fault.lost(),
        }
    }
}

impl Queue {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub(super) fn push(&mut self, class: Class, patience: Patience) -> u64 {
        self.smallest =
            if self.is_empty() { class.size() } else { self.smallest.min(class.size()) };
        self.sleepers += usize::from(patience == Patience::WaitsForHolders);
        self.tickets += 1;
        self.requests.insert(self.tickets, Request { class, patience, waker: None, failure: None });
        self.tickets
    }

    pub(super) fn remove(&mut self, ticket: u64) -> Option<Request> {
        let request = self.requests.remove(&ticket)?;
        self.sleepers -= usize::from(request.patience == Patience::WaitsForHolders);
        self.failures -= usize::from(request.failure.is_some());
        Some(request)
    }

    pub(super) fn note_failure(&mut self, ticket: u64, error: Error) {
        if let Some(request) = self.requests.get_mut(&ticket) {
            self.failures += usize::from(request.failure.replace(error).is_none());
        }
    }

    /// Ends a request with the outcome that `decide` makes of its failure, if it has one.
    pub(super) fn finish(
        &mut self,
        ticket: u64,
        decide: impl FnOnce(Option<Error>) -> Result<Block, Failure>,
    ) {
        if let Some(request) = self.remove(ticket) {
            self.outcomes.insert(ticket, decide(request.failure));
            self.woken.extend(request.waker);
        }
    }

    pub(super) fn fail_all(&mut self, fault: Fault) {
        while let Some(&ticket) = self.requests.keys().next() {
            self.finish(ticket, |_| Err(Failure::Lost(fault)));
        }
    }

    pub(super) fn take_woken(&mut self) -> Vec<Waker> {
        std::mem::take(&mut self.woken)
    }
}
