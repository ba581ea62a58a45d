//! Knowing whether a forked child can still read memory that it shares with this process.
//!
//! Across each fork, the process maps an empty file, and afterwards unmaps it. The child keeps that
//! mapping for exactly as long as it keeps the rest of our memory: until it ends or runs another
//! program, whichever descriptors it closes. Its own children inherit it too. The kernel refuses to
//! seal a file against writing while any process maps it, which is how the parent asks.

use std::sync::{
    Arc, Mutex, MutexGuard, PoisonError, Weak,
    atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
};

/// A counter that rises before and after each fork, so it is odd during one.
static CLOCK: AtomicU64 = AtomicU64::new(0);
/// Whether anyone has taken a [`Moment`] since the last fork. If not, the next child joins the
/// latest [`Brood`], so that many workers forked in a row cost one descriptor.
static IS_NEWLY_WATCHED: AtomicBool = AtomicBool::new(false);
/// The standard library's lock, which a child can release with no other thread's help.
static BROODS: Mutex<Vec<Brood>> = Mutex::new(Vec::new());

/// Children that were forked one after another, some of which may be alive.
struct Brood {
    /// The clock at the last of those forks.
    forked_at: u64,
    /// The file that they map. If the system gave none, they count as alive for ever.
    file: Option<std::fs::File>,
    alive: Arc<()>,
}

fn broods() -> MutexGuard<'static, Vec<Brood>> {
    BROODS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A point in time, from which forks are watched.
#[derive(Clone, Copy)]
pub(crate) struct Moment(u64);

impl Moment {
    #[inline]
    pub(crate) fn now() -> Moment {
        if !IS_NEWLY_WATCHED.load(SeqCst) {
            #[cfg(target_os = "linux")]
            linux::watch_forks();
            IS_NEWLY_WATCHED.store(true, SeqCst);
        }
        Moment(CLOCK.load(SeqCst))
    }

    #[inline]
    pub(crate) fn has_forked_since(self) -> bool {
        CLOCK.load(SeqCst) != self.0 & !1
    }

    /// The children forked since. Each reference dies once [`forget_ended`] has seen its children end.
    pub(crate) fn children_since(self) -> Vec<Weak<()>> {
        forget_ended();
        let broods = broods();
        let later = broods.iter().filter(|brood| brood.forked_at >= self.0);
        later.map(|brood| Arc::downgrade(&brood.alive)).collect()
    }
}

pub(crate) fn forget_ended() {
    broods().retain(Brood::may_be_alive);
}

impl Brood {
    fn may_be_alive(&self) -> bool {
        #[cfg(target_os = "linux")]
        return self.file.as_ref().is_none_or(linux::is_mapped);
        #[cfg(not(target_os = "linux"))]
        return self.file.is_none();
    }
}

#[cfg(target_os = "linux")]
mod linux {
    use std::{cell::Cell, fs::File, mem::ManuallyDrop, sync::Once};

    use memmap2::{MmapOptions, MmapRaw};
    use rustix::fs::{self, MemfdFlags, SealFlags};

    use super::*;

    type Forking = (MutexGuard<'static, Vec<Brood>>, Option<MmapRaw>);

    thread_local! {
        /// What the forking thread holds during the fork. It has no destructor, so it can be
        /// reached even while the thread is ending.
        static FORKING: Cell<Option<ManuallyDrop<Forking>>> = const { Cell::new(None) };
    }

    pub(super) fn watch_forks() {
        static WATCH: Once = Once::new();
        // SAFETY: the child's handler allocates nothing, and releases only a lock that its own
        // thread holds.
        WATCH.call_once(|| unsafe {
            libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child));
        });
    }

    pub(super) fn is_mapped(file: &File) -> bool {
        fs::fcntl_add_seals(file, SealFlags::WRITE).is_err()
    }

    extern "C" fn before() {
        let mut broods = broods();
        let forked_at = CLOCK.fetch_add(1, SeqCst) + 1;
        let last_was_just_before = |last: &Brood| last.forked_at + 2 == forked_at;
        broods.retain(Brood::may_be_alive);
        if IS_NEWLY_WATCHED.swap(false, SeqCst) || !broods.last().is_some_and(last_was_just_before)
        {
            let file = fs::memfd_create("forked", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING);
            broods.push(Brood { forked_at, file: file.ok().map(File::from), alive: Arc::new(()) });
        }
        let brood = broods.last_mut().expect("there was one, or one was added");
        let mapping =
            brood.file.as_ref().and_then(|file| MmapOptions::new().len(1).map_raw(file).ok());
        brood.forked_at = forked_at;
        brood.file.take_if(|_| mapping.is_none());
        FORKING.set(Some(ManuallyDrop::new((broods, mapping))));
    }

    extern "C" fn in_parent() {
        if let Some((broods, mapping)) = FORKING.take().map(ManuallyDrop::into_inner) {
            drop(mapping);
            CLOCK.fetch_add(1, SeqCst);
            drop(broods);
        }
    }

    extern "C" fn in_child() {
        if let Some((mut broods, mapping)) = FORKING.take().map(ManuallyDrop::into_inner) {
            std::mem::forget(mapping);
            // This closes the files, and frees no memory.
            broods.drain(..).for_each(|brood| std::mem::forget(brood.alive));
            CLOCK.fetch_add(1, SeqCst);
        }
    }
}
