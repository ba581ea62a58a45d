//! The one error type.

mod kind;

use std::{any::Any, fmt, io, ops::Range, path::PathBuf, time::Duration};

pub use kind::ErrorKind;

/// The result of every fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Sizes are in bytes unless they say otherwise.
///
/// A call that takes a buffer by value and refuses it puts the buffer in the error:
/// see [`Error::take_buffer`]. It converts to an [`io::Error`], so `?` works in `Read` and `Write`.
///
/// ```
/// # let pool = pinpool::Pool::builder().limit(pinpool::MIB).build_unpinned()?;
/// use pinpool::{Error, GIB};
///
/// let error = pool.lease::<u8>(GIB).unwrap_err();
/// assert!(matches!(error, Error::TooLarge { .. }));
/// # Ok::<(), pinpool::Error>(())
/// ```
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    /// There is no usable NVIDIA driver.
    #[error("no CUDA driver: {reason}; install NVIDIA's driver, or use `build_unpinned`")]
    #[non_exhaustive]
    NoDriver { reason: String },

    /// The driver works, but has no such device.
    #[error(
        "no CUDA device {ordinal}: the driver sees {count}; check CUDA_VISIBLE_DEVICES, \
         or use `build_unpinned`"
    )]
    #[non_exhaustive]
    NoDevice { ordinal: usize, count: usize },

    /// A setting has a value that cannot work.
    #[error("bad setting `{key}`: {problem}")]
    #[non_exhaustive]
    Config { key: String, problem: String },

    /// The driver, the device or the kind of memory cannot do this.
    #[error("not supported: {reason}")]
    #[non_exhaustive]
    Unsupported { reason: String, buffer: Returned },

    /// The pool cannot serve the request now.
    #[error(
        "cannot lease {requested} bytes from {pool}: {cause} (limit {limit}, reserved {reserved}, \
         in flight {in_flight}, free {free}, largest free run {largest_free_run})"
    )]
    #[non_exhaustive]
    Exhausted {
        pool: PoolKind,
        requested: usize,
        cause: Shortage,
        limit: usize,
        reserved: usize,
        in_flight: usize,
        free: usize,
        largest_free_run: usize,
        buffer: Returned,
    },

    /// The pool can never serve the request.
    #[error(
        "cannot lease {requested} bytes from {pool}: that is more than its limit of {limit}; \
         lease less at a time, or raise `limit`"
    )]
    #[non_exhaustive]
    TooLarge { pool: PoolKind, requested: u128, limit: usize, buffer: Returned },

    /// The request was not served in time. `in_flight` is a part of `in_use`.
    #[error(
        "no {requested} bytes came free in {pool} within {timeout:?} (limit {limit}, in use \
         {in_use}, of which in flight {in_flight}); wait longer, hold fewer leases, or raise `limit`"
    )]
    #[non_exhaustive]
    Timeout {
        pool: PoolKind,
        requested: usize,
        timeout: Duration,
        limit: usize,
        in_use: usize,
        in_flight: usize,
        buffer: Returned,
    },

    /// The driver or the system had no memory to give, though the limit allowed it.
    #[error(
        "{action} failed for {requested} bytes, with {reserved} already reserved: {reason}; \
         lower `limit` to what the system allows, or free memory elsewhere"
    )]
    #[non_exhaustive]
    OutOfMemory {
        action: &'static str,
        requested: usize,
        reserved: usize,
        reason: String,
        buffer: Returned,
    },

    /// The other side of a copy has too few elements. In a copy of many ranges, `range` is the
    /// index of the one that does not fit, and `device_buffer` that of the buffer that it names.
    #[error("{}", too_short(side, *len, *needed, range.zip(*device_buffer)))]
    #[non_exhaustive]
    TooShort {
        side: &'static str,
        len: usize,
        needed: usize,
        range: Option<usize>,
        device_buffer: Option<usize>,
        buffer: Returned,
    },

    /// An argument makes no sense.
    #[error("{problem}")]
    #[non_exhaustive]
    Invalid { problem: String, buffer: Returned },

    /// Device memory was used on a stream of another context.
    #[error(
        "the memory belongs to a context on device {memory_device}, and the stream to another \
         on device {stream_device}; use a stream of the memory's own context"
    )]
    #[non_exhaustive]
    WrongContext { memory_device: usize, stream_device: usize, buffer: Returned },

    /// The stream is capturing a graph. Nothing was queued, and the capture is intact.
    #[error(
        "the stream is capturing a graph; lease and copy before the capture, after it, or through a `Capture`"
    )]
    #[non_exhaustive]
    Capturing { buffer: Returned },

    /// The caller is a forked child of the process that started CUDA or built the pool.
    #[error(
        "this process is a fork, which cannot use its parent's pools or CUDA; spawn it instead"
    )]
    #[non_exhaustive]
    Forked { buffer: Returned },

    /// A driver call failed.
    #[error("{call} failed with {name} ({code})")]
    #[non_exhaustive]
    Driver { call: &'static str, code: u32, name: String, buffer: Returned },

    /// The pool cannot tell when queued work ends, so that work's memory is never used again.
    #[error(
        "{call} failed with {name} ({code}), so the end of a copy is unknown and its memory is \
         written off; after a GPU fault, restart the process"
    )]
    #[non_exhaustive]
    Lost { call: &'static str, code: u32, name: String },

    /// `from_raw` or a [`RawBlocks`](crate::RawBlocks) was given a pointer to no block that is
    /// leased.
    #[error(
        "{address:#x} is no block that is out: it never came from `into_raw` or an allocation of \
         this kind, or it has already been freed or passed to `from_raw`"
    )]
    #[non_exhaustive]
    UnknownPointer { address: usize },

    /// Part of the range is registered already. `existing` is `None` if other code registered it.
    #[error(
        "cannot register {requested:#x?}: it overlaps {}; drop that registration first",
        existing.as_ref().map_or("memory registered elsewhere".into(), |range| format!("{range:#x?}"))
    )]
    #[non_exhaustive]
    Overlap { requested: Range<usize>, existing: Option<Range<usize>>, buffer: Returned },

    /// A file could not be read or written. `path` is known only for a checkpoint's files.
    #[error(
        "cannot {action} {} at offset {offset}: {cause}",
        path.as_ref().map_or("the file".into(), |path| path.display().to_string())
    )]
    #[non_exhaustive]
    File { action: &'static str, path: Option<PathBuf>, offset: u64, cause: io::Error },

    /// A checkpoint, or one of its files, is missing or malformed, or cannot be replaced.
    #[error("cannot {action} {}: {cause}", path.display())]
    #[non_exhaustive]
    Checkpoint { action: &'static str, path: PathBuf, cause: io::Error },

    /// The function that fills a [`Loader`](crate::Loader)'s batch failed or panicked.
    #[error("batch {index} could not be filled: {cause}")]
    #[non_exhaustive]
    Batch { index: usize, cause: Box<dyn std::error::Error + Send + Sync> },

    /// Processes could not share memory. To a producer it means that the consumer is gone, or was
    /// never reached.
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    Connection { action: &'static str, cause: io::Error },

    /// In checking mode: memory changed while it was the pool's.
    #[error(
        "the byte at {address:#x} was written after its lease had ended; \
         look for a raw pointer, a kernel or an untracked copy that outlives a lease"
    )]
    #[non_exhaustive]
    WriteAfterReturn { address: usize },

    /// The closure given to `lend` or to `lease_interruptibly` failed.
    #[error("the work that borrowed a buffer failed: {cause}")]
    #[non_exhaustive]
    Work { cause: Box<dyn std::error::Error + Send + Sync> },

    /// A loader's thread, or the one that waits on behalf of timed and async callers, could not start.
    #[error("cannot start a helper thread: {cause}; raise the process's limit on threads")]
    #[non_exhaustive]
    Thread { cause: io::Error },
}

fn too_short(side: &str, len: usize, needed: usize, place: Option<(usize, usize)>) -> String {
    match place {
        Some((range, buffer)) => format!(
            "{side} {buffer} has {len} elements, but range {range} needs {needed}; \
             use a longer one, or correct the range"
        ),
        None => format!(
            "the {side} has {len} elements, but the copy needs {needed}; \
             use a longer one, or copy a range"
        ),
    }
}

/// Which pool an [`Error`] came from, since a call such as `device.upload` involves two.
///
/// ```
/// # let pool = pinpool::Pool::builder().limit(pinpool::MIB).build_unpinned()?;
/// use pinpool::{Error, GIB, PoolKind};
///
/// assert!(matches!(pool.lease::<u8>(GIB), Err(Error::TooLarge { pool: PoolKind::Host, .. })));
/// # Ok::<(), pinpool::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PoolKind {
    /// A [`Pool`](crate::Pool).
    Host,
    /// A [`DevicePool`](crate::DevicePool), with its device's ordinal.
    Device(u32),
}

impl fmt::Display for PoolKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            PoolKind::Host => f.write_str("the host pool"),
            PoolKind::Device(ordinal) => write!(f, "the device pool of GPU {ordinal}"),
        }
    }
}

/// Why a pool is [`Error::Exhausted`].
///
/// ```
/// # let pool = pinpool::Pool::builder().limit(pinpool::MIB).build_unpinned()?;
/// use pinpool::{Error, MIB, Shortage};
///
/// let all = pool.lease::<u8>(MIB)?;
/// assert!(matches!(pool.lease::<u8>(1), Err(Error::Exhausted { cause: Shortage::Full, .. })));
/// # Ok::<(), pinpool::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Shortage {
    /// Too many bytes are leased or in flight.
    Full,
    /// Enough bytes are free, but not in one run.
    Fragmented,
    /// The free memory is being kept for an earlier request that is waiting.
    KeptForWaiter,
    /// The limit has room, but `try_lease` never grows the pool.
    NotReserved,
    /// Dropped copies hold enough bytes, which come back by themselves. Only `try_lease` does not
    /// wait for them.
    InFlight,
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Shortage::Full => {
                "the pool is full; raise `limit` and `reserve`, or wait with `lease_timeout`"
            }
            Shortage::Fragmented => {
                "the pool is fragmented; `reserve` the limit as one range, or raise `limit`"
            }
            Shortage::KeptForWaiter => {
                "free memory is kept for an earlier request; queue with `lease_timeout`, \
                 or raise `limit` and `reserve`"
            }
            Shortage::NotReserved => {
                "`try_lease` never grows the pool; raise `reserve`, or call `lease`"
            }
            Shortage::InFlight => {
                "the memory is only in flight, and comes back when its copies end; \
                 try again, or call `lease`, which waits for them"
            }
        })
    }
}

/// The buffer of a refused call, if it had one. [`Error::take_buffer`] takes it out.
///
/// ```
/// # let pool = pinpool::Pool::builder().limit(pinpool::MIB).build_unpinned()?;
/// let mut error = pool.lease::<u8>(3)?.cast::<u32>().unwrap_err();
/// let lease: pinpool::Lease<u8> = error.take_buffer().unwrap();
/// # Ok::<(), pinpool::Error>(())
/// ```
pub struct Returned(Option<Box<dyn Any + Send + Sync>>);

impl Returned {
    pub(crate) const NONE: Returned = Returned(None);
}

impl fmt::Debug for Returned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_some() { "Some(..)" } else { "None" })
    }
}

impl Error {
    /// Takes back the buffer that a refused call was given, such as a `Lease<f32>`.
    ///
    /// It gives `None` if `B` is not that buffer's type, or if work that uses the buffer was
    /// queued before the failure. A buffer left in the error is dropped with it.
    ///
    /// ```
    /// # let pool = pinpool::Pool::builder().build_unpinned()?;
    /// let mut error = pool.lease_from_slice(&[1_u8, 2, 3])?.cast::<u16>().unwrap_err();
    /// let bytes: pinpool::Lease<u8> = error.take_buffer().unwrap();
    /// assert_eq!(*bytes, [1, 2, 3]);
    /// # Ok::<(), pinpool::Error>(())
    /// ```
    pub fn take_buffer<B: Any>(&mut self) -> Option<B> {
        let buffer = self.returned()?.0.take_if(|buffer| buffer.is::<B>())?;
        buffer.downcast().ok().map(|buffer| *buffer)
    }

    pub(crate) fn with_buffer(mut self, buffer: impl Any + Send + Sync) -> Error {
        if let Some(slot) = self.returned() {
            slot.0 = Some(Box::new(buffer));
        }
        self
    }

    /// Drops the error's buffer, for a call that leased it internally and so has none to give back.
    pub(crate) fn without_buffer(mut self) -> Error {
        if let Some(slot) = self.returned() {
            slot.0 = None;
        }
        self
    }

    fn returned(&mut self) -> Option<&mut Returned> {
        match self {
            Error::Unsupported { buffer, .. }
            | Error::Exhausted { buffer, .. }
            | Error::TooLarge { buffer, .. }
            | Error::Timeout { buffer, .. }
            | Error::OutOfMemory { buffer, .. }
            | Error::TooShort { buffer, .. }
            | Error::Invalid { buffer, .. }
            | Error::WrongContext { buffer, .. }
            | Error::Capturing { buffer }
            | Error::Forked { buffer }
            | Error::Driver { buffer, .. }
            | Error::Overlap { buffer, .. } => Some(buffer),
            _ => None,
        }
    }

    pub(crate) fn invalid(problem: impl Into<String>) -> Error {
        Error::Invalid { problem: problem.into(), buffer: Returned::NONE }
    }

    pub(crate) fn unsupported(reason: impl Into<String>) -> Error {
        Error::Unsupported { reason: reason.into(), buffer: Returned::NONE }
    }

    pub(crate) fn config(key: &str, problem: impl Into<String>) -> Error {
        Error::Config { key: key.into(), problem: problem.into() }
    }

    pub(crate) fn out_of_memory(action: &'static str, bytes: usize, why: impl ToString) -> Error {
        let (reason, buffer) = (why.to_string(), Returned::NONE);
        Error::OutOfMemory { action, requested: bytes, reserved: 0, reason, buffer }
    }

    /// Whether the source might grant the same memory in smaller calls.
    pub(crate) fn may_be_for_size(&self) -> bool {
        const INVALID_VALUE: u32 = 1;
        matches!(self, Error::OutOfMemory { .. } | Error::Driver { code: INVALID_VALUE, .. })
    }

    /// Fails unless `side`, of `len` elements, has the `needed` ones.
    pub(crate) fn check_len(side: &'static str, len: usize, needed: usize) -> Result<()> {
        match len >= needed {
            true => Ok(()),
            false => Err(Error::TooShort {
                side,
                len,
                needed,
                range: None,
                device_buffer: None,
                buffer: Returned::NONE,
            }),
        }
    }

    /// Says which of a copy's many ranges was refused, and which device buffer that range names.
    pub(crate) fn in_range(mut self, index: usize, buffer: usize) -> Error {
        match &mut self {
            Error::TooShort { range, device_buffer, .. } => {
                (*range, *device_buffer) = (Some(index), Some(buffer));
            }
            Error::Invalid { problem, .. } => {
                *problem = format!("in the host buffer, for range {index}: {problem}");
            }
            _ => {}
        }
        self
    }
}
