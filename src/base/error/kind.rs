//! Sorting errors into a few kinds, for callers that cannot match on their fields.

use std::io;

use super::Error;

/// What a caller can do about an [`Error`], from [`Error::kind`].
///
/// ```
/// # let pool = pinpool::Pool::builder().limit(pinpool::MIB).build_unpinned()?;
/// let error = pool.lease::<u8>(pinpool::GIB).unwrap_err();
/// assert_eq!(error.kind(), pinpool::ErrorKind::OutOfMemory);
/// # Ok::<(), pinpool::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// There is no driver, or no such device.
    NoGpu,
    /// The pool, the driver or the system has no room.
    OutOfMemory,
    /// No room came free in time.
    Timeout,
    /// A setting or an argument is wrong.
    Invalid,
    /// A pointer is null, foreign, or already given back.
    UnknownPointer,
    /// The stream is capturing a graph.
    Capturing,
    /// The driver, the device or a forked child cannot do this.
    Unsupported,
    /// A driver call failed.
    Driver,
    /// A file, a connection, a thread or the caller's own code failed, or checking mode found a fault.
    Other,
}

impl Error {
    /// The kind of error that this is.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Error::NoDriver { .. } | Error::NoDevice { .. } => ErrorKind::NoGpu,
            Error::Exhausted { .. } | Error::TooLarge { .. } | Error::OutOfMemory { .. } => {
                ErrorKind::OutOfMemory
            }
            Error::Timeout { .. } => ErrorKind::Timeout,
            Error::Config { .. }
            | Error::TooShort { .. }
            | Error::Invalid { .. }
            | Error::WrongContext { .. }
            | Error::Overlap { .. } => ErrorKind::Invalid,
            Error::UnknownPointer { .. } => ErrorKind::UnknownPointer,
            Error::Capturing { .. } => ErrorKind::Capturing,
            Error::Unsupported { .. } | Error::Forked { .. } => ErrorKind::Unsupported,
            Error::Driver { .. } | Error::Lost { .. } => ErrorKind::Driver,
            Error::File { .. }
            | Error::Checkpoint { .. }
            | Error::Connection { .. }
            | Error::Batch { .. }
            | Error::WriteAfterReturn { .. }
            | Error::Work { .. }
            | Error::Thread { .. } => ErrorKind::Other,
        }
    }
}

/// Picks the nearest [`io::ErrorKind`]. [`io::Error::downcast`] gives the [`Error`] back.
///
/// ```
/// use std::io;
///
/// let pool = pinpool::Pool::builder().limit(pinpool::MIB).build_unpinned()?;
/// let error = io::Error::from(pool.lease::<u8>(pinpool::GIB).unwrap_err());
/// assert_eq!(error.kind(), io::ErrorKind::OutOfMemory);
/// assert!(matches!(error.downcast(), Ok(pinpool::Error::TooLarge { .. })));
/// # Ok::<(), io::Error>(())
/// ```
impl From<Error> for io::Error {
    fn from(error: Error) -> io::Error {
        use io::ErrorKind as Kind;
        let kind = match (&error, error.kind()) {
            (
                Error::File { cause, .. }
                | Error::Checkpoint { cause, .. }
                | Error::Connection { cause, .. },
                _,
            ) => cause.kind(),
            (Error::Overlap { .. }, _) => Kind::AlreadyExists,
            (Error::WriteAfterReturn { .. }, _) => Kind::InvalidData,
            (_, ErrorKind::NoGpu) => Kind::NotFound,
            (_, ErrorKind::OutOfMemory) => Kind::OutOfMemory,
            (_, ErrorKind::Timeout) => Kind::TimedOut,
            (_, ErrorKind::Invalid | ErrorKind::UnknownPointer) => Kind::InvalidInput,
            (_, ErrorKind::Capturing) => Kind::ResourceBusy,
            (_, ErrorKind::Unsupported) => Kind::Unsupported,
            // A thread that cannot start gives `WouldBlock`, which callers take to mean "retry".
            (_, ErrorKind::Driver | ErrorKind::Other) => Kind::Other,
        };
        io::Error::new(kind, error)
    }
}
