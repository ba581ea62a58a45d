//! Turning a failed driver call into an error.

use std::{ffi::CStr, fmt, ptr};

use cudarc::driver::DriverError;

use super::{Fault, api::cuGetErrorName};
use crate::base::error::{Error, Returned};

impl Fault {
    pub(crate) fn of(call: &'static str, error: DriverError) -> Fault {
        Fault { call, code: error.0 as u32 }
    }

    /// For a call that was not made because its stream is capturing.
    pub(crate) fn capturing(call: &'static str) -> Fault {
        Fault { call, code: Fault::CAPTURE_IMPLICIT }
    }

    /// The error for queued work whose end this fault has hidden.
    pub(crate) fn lost(self) -> Error {
        Error::Lost { call: self.call, code: self.code, name: self.name() }
    }

    /// The error for a call that asked for `bytes` of memory.
    pub(crate) fn allocating(self, action: &'static str, bytes: usize) -> Error {
        match self.code {
            Self::OUT_OF_MEMORY | Self::OPERATING_SYSTEM => {
                Error::out_of_memory(action, bytes, self)
            }
            _ => self.into(),
        }
    }

    fn name(self) -> String {
        let mut name = ptr::null();
        // SAFETY: on success, the driver points `name` at a static C string.
        unsafe {
            match cuGetErrorName(self.code, &mut name) {
                Ok(()) if !name.is_null() => CStr::from_ptr(name).to_string_lossy().into_owned(),
                _ => "an unknown error".into(),
            }
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Error::from(*self).fmt(f)
    }
}

impl From<Fault> for Error {
    #[cold]
    fn from(fault: Fault) -> Error {
        let Fault { call, code } = fault;
        match code {
            Fault::MISSING => Error::unsupported(format!("the driver has no {call}; update it")),
            Fault::FORKED => Error::Forked { buffer: Returned::NONE },
            _ => Error::Driver { call, code, name: fault.name(), buffer: Returned::NONE },
        }
    }
}

/// Lets `?` mix cudarc's calls with the pool's.
impl From<DriverError> for Error {
    fn from(error: DriverError) -> Error {
        Fault::of("a cudarc call", error).into()
    }
}
