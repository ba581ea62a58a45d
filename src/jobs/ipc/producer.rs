//! A process that fills a consumer's blocks. It makes no CUDA call, takes no lock of its parent's and starts
//! no thread, so it works in a forked child.

use std::{
    fmt,
    fs::File,
    io,
    marker::PhantomData,
    ops::{Deref, DerefMut},
    os::fd::AsFd,
    ptr, slice,
    sync::Arc,
    time::{Duration, Instant},
};

use bytemuck::Pod;

use super::{
    Token,
    channel::{Channel, Patience, gone},
    exit,
    message::{self, Reply, Request, VERSION},
};
use crate::base::{
    error::{Error, PoolKind, Result, Returned},
    os::{
        fork::Process,
        memory::{self, Mapping},
        socket::{self, Socket},
    },
    sizes::KIB,
};
use crate::heap::carve::PAGE;

/// How long `attach` waits for an answer. None comes if the consumer was killed while a forked
/// child of it still holds the socket.
const WELCOME_WITHIN: Duration = Duration::from_secs(10);
/// Blocks of this size or more are mapped ahead with one system call. For a smaller block, taking
/// its few page faults is faster.
const POPULATE_FROM: usize = 64 * KIB;

/// One connection to a [`Consumer`](super::Consumer). Each thread that leases has its own.
///
/// Its tokens stay valid after it is dropped, and after its process exits.
///
/// ```no_run
/// # let address = "";
/// // SAFETY: this program touches the shared memory only through the blocks that it leases.
/// let mut producer = unsafe { pinpool::ipc::Producer::attach(address)? };
/// let mut block = producer.lease::<f32>(1024)?;
/// block.fill(1.5);
/// let bytes = block.into_token()?.to_bytes();
/// # Ok::<(), pinpool::Error>(())
/// ```
pub struct Producer {
    link: Arc<Link>,
    /// Whether the reply to the last request has not been read. No other is made until it has, so a late
    /// reply is never taken for a later request's.
    awaits_reply: bool,
    /// Whether the last request was given up, and the consumer could not be told yet.
    owes_cancel: bool,
}

/// The connection stays for as long as any block does, since the consumer frees them all when it ends.
struct Link {
    channel: Arc<Channel>,
    mapping: Mapping,
    len: usize,
    limit: u64,
    process: Process,
}

impl Producer {
    /// Connects to the consumer with this [address](super::Consumer::address), and maps its memory.
    ///
    /// # Errors
    ///
    /// [`Error::Connection`] if there is no such consumer, or if it belongs to another user.
    ///
    /// # Safety
    ///
    /// This process can then write all of the consumer's memory, under the slices of the consumer and of
    /// other producers, and they can write under its slices. So all of them are trusted to touch that memory
    /// only through the [`Outgoing`] blocks and leases that they hold, and to leave the connection's
    /// descriptors alone. A forked child must not touch a block that it inherited.
    pub unsafe fn attach(address: &str) -> Result<Producer> {
        let attach = || {
            let socket = Socket::connect(address).map_err(|cause| match cause.kind() {
                io::ErrorKind::PermissionDenied => cause,
                kind => io::Error::new(
                    kind,
                    format!("none listens at {address:?} on this machine: {cause}"),
                ),
            })?;
            let (channel, pidfd) = (Arc::new(Channel(socket)), socket::own_pidfd());
            let hello = Request::Hello { pid: std::process::id().into() };
            let patience = Patience::until(Instant::now() + WELCOME_WITHIN);
            channel.send(hello, pidfd.as_ref().map(AsFd::as_fd).as_slice(), patience)?;
            let (packet, descriptors) = channel.receive(patience)?;
            let Some((Reply::Welcome { version: VERSION, limit }, _)) = Reply::decode(&packet)
            else {
                return Err(io::Error::other("it was built with another version of pinpool"));
            };
            let mut descriptors = descriptors.into_iter();
            let no_file =
                || io::Error::other("this process may open no more files; raise `ulimit -n`");
            let file = File::from(descriptors.next().ok_or_else(no_file)?);
            channel.0.watch(descriptors.next());
            // SAFETY: by this function's contract, each process writes only the blocks that it holds.
            let mapping = unsafe { Mapping::of(&file) }?;
            Ok(Link {
                channel,
                mapping,
                len: file.metadata()?.len() as usize,
                limit,
                process: Process::current(),
            })
        };
        let link = attach()
            .map_err(|cause| Error::Connection { action: "attach to the consumer", cause })?;
        exit::say_goodbye_at_exit(&link.channel);
        Ok(Producer { link: Arc::new(link), awaits_reply: false, owes_cancel: false })
    }

    /// Leases `len` elements, which may hold an earlier block's data. At the limit it waits for as long as
    /// the consumer lives.
    pub fn lease<T: Pod>(&mut self, len: usize) -> Result<Outgoing<T>> {
        self.lease_timeout(len, Duration::MAX)
    }

    /// As [`lease`](Self::lease), but it fails with [`Error::Timeout`] in the end. A zero timeout waits for
    /// the consumer to grow the pool, or to trade free chunks for a larger one, but never for room. Whatever
    /// the timeout, copies in flight get up to 20 ms to end before the pool grows.
    ///
    /// The timeout holds while the consumer is stopped, too. Only the consumer knows what is in use, so the
    /// error then gives that as zero.
    pub fn lease_timeout<T: Pod>(&mut self, len: usize, timeout: Duration) -> Result<Outgoing<T>> {
        self.link.process.check()?;
        if align_of::<T>() > PAGE {
            return Err(Error::unsupported(
                "a block for another process is aligned to 4 KiB at most",
            ));
        }
        let requested = size_of::<T>() as u128 * len as u128;
        let bytes = u64::try_from(requested).unwrap_or(u64::MAX);
        let failed = |cause| Error::Connection { action: "lease from the consumer", cause };
        let packet = match self.ask(bytes, timeout) {
            Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                Reply::Timeout { limit: self.link.limit, in_use: 0, in_flight: 0 }.encode()
            }
            answer => answer.map_err(failed)?,
        };
        let link = &*self.link;
        let (pool, buffer, bytes) = (PoolKind::Host, Returned::NONE, bytes as usize);
        Err(match Reply::decode(&packet) {
            Some((Reply::Block { generation, secret, offset }, _))
                if link.holds::<T>(offset as usize, bytes) =>
            {
                let addr = link.mapping.addr + offset as usize;
                if bytes >= POPULATE_FROM {
                    // Shared memory is mapped writable either way, and reading maps 16 pages at a time.
                    memory::populate(addr..addr + bytes, false);
                }
                let (link, element) = (Arc::clone(&self.link), PhantomData);
                return Ok(Outgoing {
                    link,
                    addr,
                    len,
                    generation,
                    secret,
                    has_token: false,
                    element,
                });
            }
            Some((Reply::Timeout { limit, in_use, in_flight }, _)) => {
                let [limit, in_use, in_flight] =
                    [limit, in_use, in_flight].map(|bytes| bytes as usize);
                Error::Timeout { pool, requested: bytes, timeout, limit, in_use, in_flight, buffer }
            }
            Some((Reply::TooLarge { limit }, _)) => {
                Error::TooLarge { pool, requested, limit: limit as usize, buffer }
            }
            Some((Reply::Failed { reserved }, text)) => {
                let (reserved, reason) = (reserved as usize, String::from_utf8_lossy(text).into());
                Error::OutOfMemory {
                    action: "growing the consumer's pool",
                    requested: bytes,
                    reserved,
                    reason,
                    buffer,
                }
            }
            Some((Reply::Closed {}, _)) => failed(gone()),
            _ => failed(io::Error::other("its reply makes no sense")),
        })
    }

    /// Asks for a block, and returns the reply.
    fn ask(&mut self, bytes: u64, timeout: Duration) -> io::Result<Vec<u8>> {
        let (channel, patience) = (&self.link.channel, Patience::for_lease(timeout));
        if self.owes_cancel {
            channel.send(Request::Cancel {}, &[], patience)?;
            self.owes_cancel = false;
        }
        let mut left = timeout;
        if self.awaits_reply {
            let started = Instant::now();
            channel.receive(patience)?;
            self.awaits_reply = false;
            // A timeout that is not zero must stay so, or the consumer would pin before it answered.
            left =
                timeout.saturating_sub(started.elapsed()).max(timeout.min(Duration::from_nanos(1)));
        }
        let request = Request::Lease { bytes, nanoseconds: message::nanoseconds(left) };
        channel.send(request, &[], patience)?;
        let reply = channel.receive(patience);
        if reply.is_err() {
            (self.awaits_reply, self.owes_cancel) =
                (true, !channel.send_at_once(Request::Cancel {}));
        }
        Ok(reply?.0)
    }
}

impl Link {
    /// Whether these bytes are in the mapping, and aligned for `T`.
    fn holds<T>(&self, offset: usize, bytes: usize) -> bool {
        offset.is_multiple_of(align_of::<T>())
            && offset.checked_add(bytes).is_some_and(|end| end <= self.len)
    }

    fn tell(&self, request: Request) -> Result<()> {
        self.process.check()?;
        self.channel
            .send(request, &[], Patience::ENDLESS)
            .map_err(|cause| Error::Connection { action: "reach the consumer", cause })
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if self.tell(Request::Goodbye {}).is_ok() {
            self.channel.0.shut_down();
        }
    }
}

/// A block that a [`Producer`] is filling. It derefs to `[T]`. Dropping it gives it back unsent.
///
/// ```compile_fail,E0382
/// # fn fill(mut block: pinpool::ipc::Outgoing<u8>) {
/// let token = block.into_token();
/// block[0] = 1; // the block is the consumer's now
/// # }
/// ```
pub struct Outgoing<T: Pod> {
    link: Arc<Link>,
    addr: usize,
    len: usize,
    generation: u64,
    secret: u64,
    has_token: bool,
    element: PhantomData<fn() -> T>,
}

impl<T: Pod> Outgoing<T> {
    /// Shortens the block to at most `len` elements. The consumer's lease is that long.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Gives up the block, for a token that the consumer can redeem.
    ///
    /// # Errors
    ///
    /// [`Error::Connection`] if the consumer cannot be reached. Success does not show that it still lives.
    pub fn into_token(mut self) -> Result<Token> {
        let token = Token::new(self.generation, size_of_val(&*self) as u64, self.secret);
        self.link.tell(Request::HandOver { generation: self.generation })?;
        self.has_token = true;
        Ok(token)
    }
}

impl<T: Pod> Drop for Outgoing<T> {
    fn drop(&mut self) {
        if !self.has_token {
            _ = self.link.tell(Request::Release { generation: self.generation });
        }
    }
}

impl<T: Pod> Deref for Outgoing<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the range is aligned and in the mapping, which the link keeps. The consumer lends it to no
        // one else until this lets go. A file's bytes are initialised, and any bytes are a valid `Pod`.
        unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(self.addr), self.len) }
    }
}

impl<T: Pod> DerefMut for Outgoing<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and the block is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(self.addr), self.len) }
    }
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Producer").finish_non_exhaustive()
    }
}

/// Shows the generation and the length, never the elements.
impl<T: Pod> fmt::Debug for Outgoing<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outgoing")
            .field("generation", &self.generation)
            .field("len", &self.len)
            .finish()
    }
}
