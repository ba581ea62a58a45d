//! The synchronisation primitives of the pool, which loom replaces under `--cfg pinpool_loom`.

#[cfg(not(pinpool_loom))]
pub(crate) use real::*;

#[cfg(pinpool_loom)]
pub(crate) use model::*;

/// Wraps a test of `strong_count` that finds the other owners gone. If so, all that they did comes before
/// what the caller does next. The count is read with `Relaxed`, which by itself orders nothing on Arm.
#[inline]
pub(crate) fn acquire_if(are_gone: bool) -> bool {
    if are_gone {
        // This pairs with the `Release` in the drop of an `Arc`.
        fence(std::sync::atomic::Ordering::Acquire);
    }
    are_gone
}

#[cfg(not(pinpool_loom))]
mod real {
    pub(crate) use std::{
        sync::atomic::{AtomicBool, AtomicBool as ConstAtomicBool, AtomicU8, AtomicUsize, fence},
        thread::yield_now,
    };

    pub(crate) use parking_lot::Mutex;

    pub(crate) use crate::base::{
        lock::{Condvar, Lock, LockGuard, wait},
        os::barrier,
    };

    macro_rules! per_thread {
        ($($(#[$doc:meta])* static $name:ident: $type:ty = $init:expr;)*) => {
            std::thread_local! { $($(#[$doc])* static $name: $type = const { $init };)* }
        };
    }
    pub(crate) use per_thread;

    pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

    impl<T> UnsafeCell<T> {
        pub(crate) fn new(value: T) -> Self {
            UnsafeCell(value.into())
        }

        #[inline(always)]
        pub(crate) fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
            access(self.0.get())
        }
    }
}

#[cfg(pinpool_loom)]
mod model {
    use std::{ops::Deref, sync::OnceLock, time::Duration};

    pub(crate) use loom::{
        cell::UnsafeCell,
        sync::{
            Condvar, MutexGuard, MutexGuard as LockGuard,
            atomic::{AtomicBool, AtomicU8, AtomicUsize, fence},
        },
        thread::yield_now,
        thread_local as per_thread,
    };

    /// Loom's own cannot be made in a constant. This makes it at the first use, which must come before
    /// other threads share it.
    pub(crate) struct ConstAtomicBool(bool, OnceLock<AtomicBool>);

    impl ConstAtomicBool {
        pub(crate) const fn new(value: bool) -> Self {
            ConstAtomicBool(value, OnceLock::new())
        }
    }

    impl Deref for ConstAtomicBool {
        type Target = AtomicBool;

        fn deref(&self) -> &AtomicBool {
            self.1.get_or_init(|| AtomicBool::new(self.0))
        }
    }

    /// An asymmetric pair of fences orders memory exactly as two full fences do.
    pub(crate) mod barrier {
        use std::{cell::Cell, sync::atomic::Ordering::SeqCst};

        // Loom runs all the threads of a model on one of the system's.
        thread_local!(pub(crate) static IS_ASYMMETRIC: Cell<bool> = const { Cell::new(true) });

        pub(crate) fn is_asymmetric() -> bool {
            IS_ASYMMETRIC.get()
        }

        pub(crate) fn light() {
            if is_asymmetric() {
                super::fence(SeqCst);
            }
        }

        pub(crate) fn heavy() {
            super::fence(SeqCst);
        }
    }

    #[derive(Default)]
    pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

    pub(crate) use Mutex as Lock;

    impl<T> Mutex<T> {
        pub(crate) fn new(value: T) -> Self {
            Mutex(loom::sync::Mutex::new(value))
        }

        pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }

        pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
            self.0.try_lock().ok()
        }
    }

    pub(crate) fn wait<'a, T>(
        condvar: &Condvar,
        guard: MutexGuard<'a, T>,
        _timeout: Option<Duration>,
    ) -> MutexGuard<'a, T> {
        condvar.wait(guard).unwrap()
    }
}
