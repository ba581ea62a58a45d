//! The consumer's thread for one producer. It leases on that producer's behalf, so all producers share
//! the one pool, with its limit and its fair queue.

use std::{
    fs::File,
    io,
    ops::ControlFlow,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    task::Waker,
    time::{Duration, Instant},
};

use super::{
    ledger::{Ledger, Peer},
    message::{Reply, Request, VERSION},
};
use crate::base::{
    error::{Error, Result},
    os::{
        backoff::Backoff,
        exit,
        socket::{Bell, LONGEST, Received, Socket},
    },
    wait::block_on,
};
use crate::heap::source::Arena;
use crate::pools::host::{Lease, Pool};

/// A producer that has waited this long, or for all of its timeout, has the blocks of killed producers taken back for it.
const PATIENCE: Duration = Duration::from_millis(250);

/// About what it takes to pin a chunk, so a copy that ends within this is the quicker source of room.
const GRACE: Duration = Duration::from_millis(20);

/// How often a request is tried again when the shared file had no gap for its chunk. The pool's queue knows
/// only of the limit, so nothing else would wake it.
const RETRY_EVERY: Duration = Duration::from_millis(10);

/// What the consumer and all of its threads share.
pub(super) struct Hub {
    pub(super) ledger: Ledger,
    pub(super) pool: Pool,
    pub(super) file: Arc<File>,
    /// The address of the file's first byte.
    pub(super) base: usize,
    /// Producers watch this for the consumer's death.
    pub(super) pidfd: Option<OwnedFd>,
}

impl Hub {
    /// A consumer that catches up queues many copies at once, and its producers all ask for new blocks.
    /// Growing for each such burst would slowly double the pool, so this first gives those copies a moment.
    /// It does not wait at the limit, where the request's own timeout decides.
    fn lease_without_growing(&self, bytes: usize) -> Option<Result<Lease<u8>>> {
        let (started, backoff) = (Instant::now(), Backoff::new());
        while !self.ledger.is_closed() && started.elapsed() < GRACE {
            if let Some(outcome) = self.pool.lease_if_ready(bytes) {
                return Some(outcome);
            }
            let stats = self.pool.stats();
            let may_grow = bytes <= stats.limit.saturating_sub(stats.reserved);
            if !may_grow || stats.in_flight - stats.written_off < bytes.max(1) {
                break;
            }
            backoff.pause();
        }
        None
    }
}

pub(super) struct Line {
    pub(super) socket: Socket,
    pub(super) bell: Arc<Bell>,
}

pub(super) struct Server {
    hub: Arc<Hub>,
    line: Arc<Line>,
    peer: Arc<Peer>,
    /// The generation of the block that answered the last request, if one did.
    last_lent: Option<u64>,
    /// Whether the producer has given up on the last request.
    is_cancelled: bool,
    has_said_goodbye: bool,
    is_gone: bool,
}

impl Server {
    pub(super) fn run(hub: Arc<Hub>, line: Arc<Line>, peer: Arc<Peer>) {
        let mut server = Server {
            hub,
            line,
            peer,
            last_lent: None,
            is_cancelled: false,
            has_said_goodbye: false,
            is_gone: false,
        };
        if let Err(error) = server.serve() {
            tracing::warn!(%error, "lost touch with a producer; the blocks that it is filling leak");
        }
        server.hub.ledger.disconnect(&server.peer, server.is_gone);
        server.line.socket.shut_down();
        if server.hub.ledger.has_tokens(&server.peer) && !server.has_left_by_choice() {
            _ = server.peer.killed.set(Instant::now());
        }
    }

    fn has_left_by_choice(&self) -> bool {
        self.has_said_goodbye || self.line.socket.pidfd().is_some_and(exit::has_exited)
    }

    /// It goes on after the consumer is dropped, for as long as the producer is filling a block.
    fn serve(&mut self) -> io::Result<()> {
        let hub = Arc::clone(&self.hub);
        while !self.is_gone && (!hub.ledger.is_closed() || hub.ledger.is_filling(&self.peer)) {
            match self.listen(None)? {
                Some(Request::Hello { pid }) => {
                    _ = self.peer.pid.set(pid);
                    let descriptors = [Some(hub.file.as_fd()), hub.pidfd.as_ref().map(AsFd::as_fd)];
                    let descriptors = Vec::from_iter(descriptors.into_iter().flatten());
                    let welcome =
                        Reply::Welcome { version: VERSION, limit: hub.pool.limit() as u64 };
                    self.line.socket.send(&welcome.encode(), &descriptors).or_else(unless_gone)?;
                }
                Some(Request::Lease { bytes, nanoseconds }) => {
                    (self.last_lent, self.is_cancelled) = (None, false);
                    let outcome = self.lease(bytes as usize, Duration::from_nanos(nanoseconds))?;
                    let reply = self.reply(outcome);
                    self.line.socket.send(&reply, &[]).or_else(unless_gone)?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Waits for one message or for the bell. It acts on a message that needs no reply, and returns any other.
    fn listen(&mut self, timeout: Option<Duration>) -> io::Result<Option<Request>> {
        if !self.line.bell.wait_beside(&self.line.socket, timeout)? {
            return Ok(None);
        }
        match self.line.socket.receive()? {
            Received::NothingYet => {}
            Received::End => self.is_gone = true,
            Received::Packet(packet, mut descriptors) => {
                self.line.socket.watch(descriptors.pop());
                match Request::decode(&packet).map(|(request, _)| request) {
                    Some(Request::Release { generation }) => {
                        self.hub.ledger.let_go(generation, &self.peer, false)
                    }
                    Some(Request::HandOver { generation }) => {
                        self.hub.ledger.let_go(generation, &self.peer, true)
                    }
                    Some(Request::Cancel {}) => {
                        self.is_cancelled = true;
                        if let Some(generation) = self.last_lent.take() {
                            self.hub.ledger.let_go(generation, &self.peer, false);
                        }
                    }
                    Some(Request::Goodbye {}) => self.has_said_goodbye = true,
                    request => return Ok(request),
                }
            }
        }
        Ok(None)
    }

    /// Keeps listening while it waits, since the producer's other threads may give blocks back.
    /// It gives `None` if either side leaves meanwhile, or if the producer gives up.
    fn lease(&mut self, bytes: usize, timeout: Duration) -> io::Result<Option<Result<Lease<u8>>>> {
        let (hub, started) = (Arc::clone(&self.hub), Instant::now());
        if let Some(outcome) = hub.lease_without_growing(bytes) {
            return Ok(Some(outcome));
        }
        if timeout.is_zero() {
            return Ok((!hub.ledger.is_closed()).then(|| hub.pool.lease_timeout(bytes, timeout)));
        }
        let waker = Waker::from(Arc::clone(&self.line.bell));
        let mut waited = Duration::ZERO;
        // It gives up only after a try that came when the whole timeout had passed.
        let mut pause = |longest: Duration| {
            if waited >= timeout {
                return ControlFlow::Break(Ok(Some(Err(hub.pool.time_out(bytes, timeout)))));
            }
            let heard = self.listen(Some(longest.min(timeout.saturating_sub(started.elapsed()))));
            if heard.is_err() || self.is_gone || self.is_cancelled || hub.ledger.is_closed() {
                return ControlFlow::Break(heard.map(|_| None));
            }
            waited = started.elapsed();
            if waited >= PATIENCE.min(timeout) {
                hub.ledger.revoke_killed();
            }
            ControlFlow::Continue(())
        };
        while !hub.ledger.is_closed() {
            match block_on(hub.pool.lease_async(bytes), &waker, || pause(PATIENCE)) {
                Ok(Err(error)) if Arena::found_no_gap(&error, &hub.file) => {}
                Ok(outcome) => return Ok(Some(outcome)),
                Err(gave_up) => return gave_up,
            }
            if let ControlFlow::Break(gave_up) = pause(RETRY_EVERY) {
                return gave_up;
            }
        }
        Ok(None)
    }

    fn reply(&mut self, outcome: Option<Result<Lease<u8>>>) -> Vec<u8> {
        let reply = match outcome {
            None if self.is_cancelled => Reply::Cancelled {},
            None => Reply::Closed {},
            Some(Ok(lease)) => {
                let offset = if lease.is_empty() {
                    0
                } else {
                    (lease.as_ptr().addr() - self.hub.base) as u64
                };
                let lent = self.hub.ledger.lend(lease, &self.peer);
                self.last_lent = lent.map(|(generation, _)| generation);
                lent.map_or(Reply::Closed {}, |(generation, secret)| Reply::Block {
                    generation,
                    secret,
                    offset,
                })
            }
            Some(Err(Error::Timeout { limit, in_use, in_flight, .. })) => Reply::Timeout {
                limit: limit as u64,
                in_use: in_use as u64,
                in_flight: in_flight as u64,
            },
            Some(Err(Error::TooLarge { limit, .. })) => Reply::TooLarge { limit: limit as u64 },
            Some(Err(error)) => {
                let mut packet =
                    Reply::Failed { reserved: self.hub.pool.stats().reserved as u64 }.encode();
                packet.extend(match error {
                    Error::OutOfMemory { reason, .. } => reason.into_bytes(),
                    other => other.to_string().into_bytes(),
                });
                packet.truncate(LONGEST);
                return packet;
            }
        };
        reply.encode()
    }
}

/// A reply to a producer that has gone is no failure. Its last messages are still to be read.
fn unless_gone(error: io::Error) -> io::Result<()> {
    match error.kind() {
        io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => Ok(()),
        _ => Err(error),
    }
}
