//! What lies between the dispatcher and the consumer.

use std::{
    collections::VecDeque,
    task::{Context, Poll, Waker},
    time::Instant,
};

use parking_lot::Mutex;

use super::Batch;
use crate::base::{
    error::{Error, Result},
    os::wake,
};

#[derive(Default)]
pub(super) struct Outbox(Mutex<Contents>);

#[derive(Default)]
struct Contents {
    ready: VecDeque<Delivery>,
    /// The consumer, and since when it has been waiting.
    waiting: Option<(Waker, Instant)>,
    /// The error that ends the consumer's current wait. It takes the place of no batch.
    timeout: Option<Error>,
}

pub(super) enum Delivery {
    /// A batch's position, and the batch.
    Batch(usize, Result<Batch>),
    Timeout(Error),
}

impl Outbox {
    pub(super) fn deliver(&self, delivery: Delivery) {
        let mut contents = self.0.lock();
        let waiting = contents.waiting.take();
        match delivery {
            Delivery::Batch(..) => contents.ready.push_back(delivery),
            Delivery::Timeout(error) => contents.timeout = waiting.is_some().then_some(error),
        }
        drop(contents);
        waiting.into_iter().for_each(|(waker, _)| wake::wake(waker));
    }

    pub(super) fn waiting_since(&self) -> Option<Instant> {
        self.0.lock().waiting.as_ref().map(|&(_, since)| since)
    }

    pub(super) fn poll(&self, context: &mut Context<'_>) -> Poll<Delivery> {
        // Cloned and dropped outside the lock, since either can run an executor's code.
        let waker = context.waker().clone();
        let mut contents = self.0.lock();
        let timeout = contents.timeout.take().map(Delivery::Timeout);
        if let Some(delivery) = contents.ready.pop_front().or(timeout) {
            return Poll::Ready(delivery);
        }
        let since = contents.waiting.as_ref().map_or_else(Instant::now, |&(_, since)| since);
        let earlier = contents.waiting.replace((waker, since));
        drop((contents, earlier));
        Poll::Pending
    }

    /// Ends a wait, which may have been given up.
    pub(super) fn stop_waiting(&self) {
        let mut contents = self.0.lock();
        let over = (contents.waiting.take(), contents.timeout.take());
        drop((contents, over));
    }
}
