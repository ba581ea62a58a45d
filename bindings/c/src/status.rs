//! Turning errors and panics into a code and a text.

use std::{
    cell::RefCell,
    ffi::{CString, c_char},
    panic::{self, AssertUnwindSafe},
};

use pinpool::{Error, ErrorKind};

/// What every call returns. After any but `PINPOOL_STATUS_OK`, `pinpool_last_error` says more.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum PinpoolStatus {
    Ok = 0,
    /// There is no driver, or no such device.
    NoGpu = 1,
    /// The pool, the driver or the system has no room.
    OutOfMemory = 2,
    /// No room came free in time.
    Timeout = 3,
    /// A setting or an argument is wrong.
    Invalid = 4,
    /// A block's pointer is null, foreign, or already freed.
    UnknownPointer = 5,
    /// The stream is capturing a graph.
    Capturing = 6,
    /// The driver, the device or a forked child cannot do this.
    Unsupported = 7,
    /// A driver call failed.
    Driver = 8,
    /// Anything else, a fault in pinpool included.
    Other = 9,
}

pub(crate) struct Failure(PinpoolStatus, String);

pub(crate) fn invalid(problem: impl Into<String>) -> Failure {
    Failure(PinpoolStatus::Invalid, problem.into())
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        let status = match error.kind() {
            ErrorKind::NoGpu => PinpoolStatus::NoGpu,
            ErrorKind::OutOfMemory => PinpoolStatus::OutOfMemory,
            ErrorKind::Timeout => PinpoolStatus::Timeout,
            ErrorKind::Invalid => PinpoolStatus::Invalid,
            ErrorKind::UnknownPointer => PinpoolStatus::UnknownPointer,
            ErrorKind::Capturing => PinpoolStatus::Capturing,
            ErrorKind::Unsupported => PinpoolStatus::Unsupported,
            ErrorKind::Driver => PinpoolStatus::Driver,
            _ => PinpoolStatus::Other,
        };
        Failure(status, error.to_string())
    }
}

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

/// Runs the body of an exported function.
pub(crate) fn report(body: impl FnOnce() -> Result<(), Failure>) -> PinpoolStatus {
    let Failure(status, text) = match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return PinpoolStatus::Ok,
        Ok(Err(failure)) => failure,
        Err(_) => Failure(PinpoolStatus::Other, "pinpool panicked; see standard error".into()),
    };
    _ = LAST_ERROR.try_with(|last| last.replace(CString::new(text).unwrap_or_default()));
    status
}

/// The text of this thread's latest error, or "" if it has had none. It is valid until the next.
#[unsafe(no_mangle)]
pub extern "C" fn pinpool_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}
