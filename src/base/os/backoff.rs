//! Pacing for polls of the GPU.
//!
//! CUDA cannot wait for the first of several events, and an event that a thread can sleep on
//! (`CU_EVENT_BLOCKING_SYNC`) adds 1.5 us to every copy. So the pool polls.

use std::time::{Duration, Instant};

/// The shortest sleep takes about 80 us, so a wait that may end sooner is better spent awake.
const AWAKE: Duration = Duration::from_micros(100);
/// The same for a caller that is blocked on one copy or graph, where being late slows the whole job.
/// After this long, a sleep adds only a few percent.
const AWAKE_FOR_RESULT: Duration = Duration::from_millis(2);
const SHORTEST: Duration = Duration::from_micros(10);
/// The longest sleep between polls. Waking a core takes up to 40 us in a virtual machine, so
/// polling at this pace costs 2% of a core.
const LONGEST: Duration = Duration::from_millis(2);

pub(crate) struct Backoff(Instant);

impl Backoff {
    pub(crate) fn new() -> Backoff {
        Backoff(Instant::now())
    }

    /// How long to sleep before the next poll: a sixteenth of the wait so far.
    pub(crate) fn interval(&self) -> Duration {
        (self.0.elapsed() / 16).clamp(SHORTEST, LONGEST)
    }

    /// Pauses a thread that has nothing else to wait for.
    pub(crate) fn pause(&self) {
        self.pause_after(AWAKE);
    }

    /// As [`Self::pause`], for a caller that waits for its own result.
    pub(crate) fn pause_for_result(&self) {
        self.pause_after(AWAKE_FOR_RESULT);
    }

    fn pause_after(&self, awake: Duration) {
        if self.0.elapsed() < awake {
            std::thread::yield_now();
        } else {
            std::thread::sleep(self.interval());
        }
    }
}
