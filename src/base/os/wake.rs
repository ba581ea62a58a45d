//! Running user code, such as a task's waker, without letting its panic out.

use std::{
    mem,
    panic::{self, AssertUnwindSafe},
    task::Waker,
};

/// Wakes a task. If the waker panics, only that task is lost.
pub(crate) fn wake(waker: Waker) {
    contain(|| waker.wake());
}

/// Drops a waker without waking it, and likewise survives its panic.
pub(crate) fn discard(waker: Waker) {
    contain(|| drop(waker));
}

/// The panic hook has already reported whatever is caught here.
pub(crate) fn contain(call: impl FnOnce()) {
    if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(call)) {
        // The payload's drop is user code too. If it panics, the second payload is leaked, since
        // dropping that could go on for ever.
        _ = panic::catch_unwind(AssertUnwindSafe(|| drop(payload))).map_err(mem::forget);
    }
}
