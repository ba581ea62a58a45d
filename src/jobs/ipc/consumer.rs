//! The process that owns the pool and the GPU.

use std::{
    fmt,
    hash::{BuildHasher, RandomState},
    io, mem,
    sync::{Arc, Weak},
    thread::{self, JoinHandle},
    time::Duration,
};

use bytemuck::Pod;
use cudarc::driver::CudaContext;
use parking_lot::Mutex;

use super::{
    Token,
    ledger::{Ledger, Peer},
    server::{Hub, Line, Server},
};
use crate::base::{
    error::{Error, Result},
    os::{
        memory::Mapping,
        socket::{self, Bell, Socket},
    },
};
use crate::heap::source::{Arena, Source};
use crate::pools::host::{Builder, Lease, Pool};

/// A pool whose blocks [`Producer`](super::Producer)s in other processes lease and fill. It has a thread
/// that accepts them, and one for each.
///
/// Dropping it fails every producer's next lease, and frees the blocks whose tokens were not redeemed.
/// Leases may outlive it, and a block that is being filled stays valid until its producer lets go.
///
/// ```no_run
/// use pinpool::{GIB, Pool, ipc::Consumer};
///
/// let consumer = Consumer::new(Pool::builder().limit(GIB), &pinpool::context(0)?)?;
/// std::process::Command::new("worker").arg(consumer.address()).spawn()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Consumer {
    address: String,
    door: Arc<Door>,
    /// `None` only while this drops.
    acceptor: Option<JoinHandle<()>>,
}

/// Where producers come in.
struct Door {
    hub: Arc<Hub>,
    listener: Line,
    connections: Mutex<Vec<Connection>>,
}

struct Connection {
    /// The thread owns the line, so that its descriptors close when the producer goes.
    line: Weak<Line>,
    peer: Arc<Peer>,
    thread: JoinHandle<()>,
}

impl Consumer {
    /// A pool of pinned, shared memory with the builder's settings, of which the source plays no part.
    ///
    /// # Errors
    ///
    /// Those of [`Builder::build`], and [`Error::Connection`] if the system gives no shared memory or socket,
    /// or if `ulimit -f` is below the pool's limit.
    pub fn new(builder: Builder, context: &Arc<CudaContext>) -> Result<Consumer> {
        Consumer::start(builder, Some(context))
    }

    /// The same over ordinary shared memory, with no CUDA.
    pub fn unpinned(builder: Builder) -> Result<Consumer> {
        Consumer::start(builder, None)
    }

    /// Pins an [`unpinned`](Self::unpinned) consumer's memory from now on, blocks that are out included.
    /// A child that is forked after CUDA has started cannot use it, so this lets producers be forked first.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`] if a chunk cannot be pinned. The consumer goes on working.
    pub fn pin(&self, context: &Arc<CudaContext>) -> Result<()> {
        self.pool().pin_from_now_on(context)
    }

    fn start(builder: Builder, context: Option<&Arc<CudaContext>>) -> Result<Consumer> {
        let limits = builder.limits()?;
        let arena = Arena::new(limits.limit, context, builder.config.numa_node)?;
        let (file, base) = (Arc::clone(&arena.file), arena.base());
        let pool = builder.finish(
            Box::new(arena),
            limits,
            context.map(|context| (Source::Shared, context)),
        )?;
        let pidfd = socket::own_pidfd();
        let hub = Arc::new(Hub { ledger: Ledger::default(), pool, file, base, pidfd });

        let address =
            format!("pinpool-{}-{:016x}", std::process::id(), RandomState::new().hash_one(base));
        let listen = || Ok(Line { socket: Socket::listen(&address)?, bell: Bell::new()? });
        let listener = listen()
            .map_err(|cause| Error::Connection { action: "listen for producers", cause })?;
        let door = Arc::new(Door { hub, listener, connections: Mutex::default() });
        let theirs = Arc::clone(&door);
        let acceptor = spawn(move || theirs.keep()).map_err(|cause| Error::Thread { cause })?;
        Ok(Consumer { address, door, acceptor: Some(acceptor) })
    }

    /// What a producer [attaches](super::Producer::attach) to. It is short, plain text, so it can go in an
    /// argument or an environment variable.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// The pool, for its statistics and chunks, to trim it, or to lease from it in this process. A block
    /// that a producer has, or whose token is on its way, counts as leased.
    pub fn pool(&self) -> &Pool {
        &self.door.hub.pool
    }

    /// Takes the block that a token stands for, as an ordinary lease. It never waits.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a token that is damaged, stale, or another consumer's. If the bytes are no whole
    /// number of `T`, that error has them as a `Lease<u8>`.
    pub fn redeem<T: Pod>(&self, token: Token) -> Result<Lease<T>> {
        self.pool().check_process()?;
        self.door.hub.ledger.redeem(token)?.cast()
    }

    /// Maps the pool's memory a second time, at addresses that are never pinned. It is for the Python
    /// package, whose batches must look pinned to the driver only where PyTorch's would.
    ///
    /// Returns what to add to a block's address, wrapping, and an object that keeps the new addresses.
    #[doc(hidden)]
    pub fn map_unpinned(&self) -> Result<(usize, impl Send + Sync + use<>)> {
        let hub = &self.door.hub;
        // SAFETY: only an address leaves here, and whoever reads through it must hold the block.
        let mapping = unsafe { Mapping::of(&hub.file) }
            .map_err(|cause| Error::Connection { action: "map the shared memory", cause })?;
        Ok((mapping.addr.wrapping_sub(hub.base), mapping))
    }

    /// Takes back the blocks whose tokens a process has made and nobody has redeemed, and returns how many
    /// there were. `pid` is that process's `std::process::id()`. Those tokens become stale.
    ///
    /// Call it when a producer has ended and no more of its tokens can arrive.
    pub fn revoke(&self, pid: u32) -> Result<usize> {
        self.pool().check_process()?;
        self.door.join(|connection| {
            connection.peer.pid.get() == Some(&pid.into()) && connection.is_over()
        });
        Ok(self.door.hub.ledger.revoke(pid))
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name("pinpool-ipc".into()).spawn(work)
}

impl Connection {
    /// Whether its thread has only the producer's last messages to read.
    fn is_over(&self) -> bool {
        self.line.upgrade().is_none_or(|line| line.socket.is_hung_up())
    }
}

impl Door {
    fn keep(&self) {
        while !self.hub.ledger.is_closed() {
            match self.admit() {
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                    tracing::warn!(%error, "could not accept a producer");
                    // With no descriptor to spare, the same producer would be tried again at once.
                    thread::sleep(Duration::from_millis(10));
                }
                _ => {}
            }
        }
    }

    fn admit(&self) -> io::Result<()> {
        self.listener.bell.wait_beside(&self.listener.socket, None)?;
        let line = Arc::new(Line { socket: self.listener.socket.accept()?, bell: Bell::new()? });
        let (hub, peer) = (Arc::clone(&self.hub), Arc::<Peer>::default());
        let (weak, theirs) = (Arc::downgrade(&line), Arc::clone(&peer));
        let mut connections = self.connections.lock();
        connections.retain(|connection| !connection.thread.is_finished());
        connections.push(Connection {
            line: weak,
            peer,
            thread: spawn(move || Server::run(hub, line, theirs))?,
        });
        Ok(())
    }

    /// Waits for the threads of the chosen connections, which must be about to end.
    fn join(&self, is_chosen: impl Fn(&Connection) -> bool) {
        let chosen = Vec::from_iter(
            self.connections.lock().extract_if(.., |connection| is_chosen(connection)),
        );
        chosen.into_iter().for_each(|connection| _ = connection.thread.join());
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        let (door, acceptor) = (&self.door, self.acceptor.take());
        if self.pool().check_process().is_err() {
            return mem::forget((Arc::clone(door), acceptor));
        }
        door.hub.ledger.close();
        door.listener.bell.ring();
        _ = acceptor.map(JoinHandle::join);
        door.listener.socket.shut_down();
        door.join(|connection| {
            connection.line.upgrade().inspect(|line| line.bell.ring());
            connection.is_over() || !door.hub.ledger.is_filling(&connection.peer)
        });
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer")
            .field("address", &self.address)
            .field("pool", self.pool())
            .finish()
    }
}
