//! Holding a stream shut, so that a race happens every time.

use std::{
    panic,
    sync::{
        Arc, Barrier, LazyLock,
        atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::SeqCst},
        mpsc,
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use pinpool::cudarc::driver::{CudaStream, sys};

/// Gates take the flags in turn, and each waits for a higher value than the flag's last one did.
const FLAGS: usize = 4096;
/// How long a failing test gives the GPU to see that a gate has opened, before its threads end.
const DRAIN: Duration = Duration::from_millis(50);

/// A failing test must not hang a GPU. The stand-in can afford to wait for a sanitizer's pace.
fn longest_shut() -> Duration {
    Duration::from_secs(if super::on_stand_in() { 60 } else { 5 })
}

/// Pinned once and never freed, since freeing would wait for every gate.
static PINNED: LazyLock<&[AtomicU32]> = LazyLock::new(|| {
    let flags = thread::spawn(|| {
        super::context().bind_to_thread().unwrap();
        let mut start = std::ptr::null_mut();
        // SAFETY: the driver allocates this many bytes, which are then zeroed and never freed.
        unsafe {
            sys::cuMemAllocHost_v2(&mut start, 4 * FLAGS).result().unwrap();
            start.write_bytes(0, 4 * FLAGS);
            std::slice::from_raw_parts(start.cast::<AtomicU32>(), FLAGS)
        }
    });
    flags.join().unwrap()
});

pub(super) fn prepare() {
    LazyLock::force(&PINNED);
}

/// Work queued on the stream after this is made does not run until it opens or drops.
///
/// No thread that has used its per-thread stream may end while a gate is shut. Driver 580 then
/// spins in that thread's exit for good, even once the gate has opened.
pub struct Gate {
    opener: mpsc::Sender<()>,
    timer: Option<JoinHandle<bool>>,
}

impl Gate {
    pub fn shut(stream: &Arc<CudaStream>) -> Gate {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let (number, (opener, opened)) = (NEXT.fetch_add(1, SeqCst), mpsc::channel());
        let (flag, value) = (&PINNED[number % FLAGS], (number / FLAGS) as u32 + 1);
        let timer = thread::spawn(move || {
            let expired =
                opened.recv_timeout(longest_shut()) == Err(mpsc::RecvTimeoutError::Timeout);
            flag.fetch_max(value, SeqCst);
            expired
        });
        stream.context().bind_to_thread().unwrap();
        // SAFETY: the flag is pinned for ever. Flags of 0 mean "until it is at least the value".
        unsafe { sys::cuStreamWaitValue32_v2(stream.cu_stream(), flag.as_ptr() as u64, value, 0) }
            .result()
            .unwrap();
        Gate { opener, timer: Some(timer) }
    }

    /// Opens the gate, and checks that nothing had waited for it until it opened by itself.
    #[track_caller]
    pub fn open(mut self) {
        assert!(!self.had_expired(), "something waited for a gated stream");
    }

    /// Runs `blocked` on another thread, and checks that it ends only after the gate has opened.
    ///
    /// The stand-in says when that thread is waiting. A real driver cannot, so it gets 100 ms.
    #[track_caller]
    pub fn holds_back<R: Send>(mut self, blocked: impl FnOnce() -> R + Send) -> R {
        let (ended, opened) = (AtomicBool::new(false), Barrier::new(2));
        thread::scope(|scope| {
            let thread = scope.spawn(|| {
                let result = panic::catch_unwind(panic::AssertUnwindSafe(blocked));
                ended.store(true, SeqCst);
                opened.wait();
                result
            });
            if super::on_stand_in() {
                super::sim("forget polls");
                let has_shown = || ended.load(SeqCst) || super::sim("held up") == 1;
                super::eventually("the call ends, or waits for the GPU", has_shown);
            } else {
                thread::sleep(Duration::from_millis(100));
            }
            let (early, expired) = (ended.load(SeqCst), self.had_expired());
            if early {
                thread::sleep(DRAIN);
            }
            opened.wait();
            let result = thread.join().unwrap().unwrap_or_else(|panic| panic::resume_unwind(panic));
            assert!(!early, "it did not wait for the gated stream");
            assert!(!expired, "something waited for a gated stream");
            result
        })
    }

    /// Opens the gate, and says whether it had opened by itself.
    fn had_expired(&mut self) -> bool {
        _ = self.opener.send(());
        self.timer.take().is_some_and(|timer| timer.join().unwrap())
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        if self.timer.is_some() {
            self.had_expired();
            thread::sleep(DRAIN);
        }
    }
}
