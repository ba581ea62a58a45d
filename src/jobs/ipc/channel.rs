//! A producer's end of the connection, and how long it waits for the consumer.

use std::{
    io::{self, ErrorKind},
    os::fd::{BorrowedFd, OwnedFd},
    time::{Duration, Instant},
};

use super::message::Request;
use crate::base::os::socket::{self, PollFlags, Received, Socket};

/// Once an answer is due, this is how often the producer looks whether the consumer is stopped.
const LOOK_EVERY: Duration = Duration::from_millis(25);
/// How late an answer may be if the consumer is not seen to be stopped. One on a busy machine needs a
/// few time slices, and one that is frozen or in another container never shows as stopped.
const LATEST: Duration = Duration::from_millis(500);

/// How long a call waits for the consumer.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    /// When the answer is due. From then on, a consumer that is stopped is not waited for.
    due: Option<Instant>,
    /// When no consumer is waited for any longer.
    end: Option<Instant>,
}

impl Patience {
    pub(super) const ENDLESS: Patience = Patience { due: None, end: None };

    pub(super) fn until(end: Instant) -> Patience {
        Patience { due: Some(end), end: Some(end) }
    }

    /// The consumer answers by the end of the timeout. Only for a timeout of zero does it pin first, which
    /// can take any time.
    pub(super) fn for_lease(timeout: Duration) -> Patience {
        let due = Instant::now().checked_add(timeout);
        let end = due.filter(|_| !timeout.is_zero()).and_then(|due| due.checked_add(LATEST));
        Patience { due, end }
    }
}

/// Its calls fail with `TimedOut` when their patience ends, and with `BrokenPipe` if the consumer is gone.
pub(super) struct Channel(pub(super) Socket);

pub(super) fn gone() -> io::Error {
    io::Error::new(ErrorKind::BrokenPipe, "it has been dropped, or its process has ended")
}

impl Channel {
    pub(super) fn send(
        &self,
        request: Request,
        descriptors: &[BorrowedFd<'_>],
        patience: Patience,
    ) -> io::Result<()> {
        loop {
            let Err(error) = self.0.send(&request.encode(), descriptors) else { return Ok(()) };
            match error.kind() {
                ErrorKind::WouldBlock => self.wait(PollFlags::OUT, patience)?,
                ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => return Err(gone()),
                _ => return Err(error),
            }
        }
    }

    /// Sends with no wait, even to a consumer that has stopped reading, and says whether that worked.
    pub(super) fn send_at_once(&self, request: Request) -> bool {
        self.0.send_past_full(&request.encode()).is_ok()
    }

    pub(super) fn receive(&self, patience: Patience) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
        loop {
            self.wait(PollFlags::IN, patience)?;
            match self.0.receive()? {
                Received::Packet(packet, descriptors) => return Ok((packet, descriptors)),
                Received::End => return Err(gone()),
                Received::NothingYet => {}
            }
        }
    }

    /// Waits for the socket. It may return early.
    fn wait(&self, events: PollFlags, Patience { due, end }: Patience) -> io::Result<()> {
        let left = due.map(|due| due.saturating_duration_since(Instant::now()).max(LOOK_EVERY));
        if socket::wait(&self.0, events, None, left)?.socket {
            return Ok(());
        }
        let has_passed = |time: Option<Instant>| time.is_some_and(|time| time <= Instant::now());
        match has_passed(end) || has_passed(due) && self.0.is_peer_stopped() {
            true => Err(io::Error::new(ErrorKind::TimedOut, "it does not answer")),
            false => Ok(()),
        }
    }
}
